"""Train on many engines at once, stop halfway, and resume from a checkpoint."""

import doom_envs
from sb3_dueling_per import DuelingDoubleDQN

STEPS = 200_000

envs = doom_envs.make_vec_env("DeadlyCorridor-v0", n_envs=16)
model = DuelingDoubleDQN("CnnPolicy", envs, batch_size=128, train_freq=2, seed=0)
model.learn(STEPS, lambda *_: model.num_timesteps < STEPS // 2)
model.save_checkpoint("corridor")

model = DuelingDoubleDQN.load_checkpoint("corridor", envs)
model.learn(STEPS - model.num_timesteps)  # every schedule continues from its saved value
print(f"wins in training: {sum(model.ep_success_buffer)} of the last {len(model.ep_success_buffer)}")
envs.close()
