"""Start a new corridor agent from episodes of the pretrained one."""

import gymnasium as gym

from sb3_dueling_per import DuelingDoubleDQN, load_agent


def record_episode(model, env, seed):
    observation, _ = env.reset(seed=seed)
    episode = {"observations": [observation], "actions": [], "rewards": [], "terminations": []}
    terminated = truncated = False
    while not (terminated or truncated):
        action, _ = model.predict(observation, deterministic=True)
        observation, reward, terminated, truncated, _ = env.step(action)
        for values, value in zip(episode.values(), (observation, action, reward, terminated), strict=True):
            values.append(value)
    return episode


with gym.make("DeadlyCorridor-v0") as env:
    teacher = load_agent(env)
    model = DuelingDoubleDQN("CnnPolicy", env, seed=0)
    model.add_demonstrations([record_episode(teacher, env, seed) for seed in range(20)])
    model.train(gradient_steps=200, batch_size=32)
    model.learn(100_000)
