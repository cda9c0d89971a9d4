"""Use the class in place of SB3's DQN."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling_per import DuelingDoubleDQN

model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", seed=0).learn(30_000)
model.save("cartpole")

mean, std = evaluate_policy(DuelingDoubleDQN.load("cartpole"), model.get_env())
print(f"return {mean:.0f} ± {std:.0f}")
