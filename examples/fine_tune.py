"""Fine-tune the pretrained agent at another skill, and print its first Q-value."""

import gymnasium as gym

from sb3_dueling_per import load_agent

with gym.make("DeadlyCorridor-v0", skill=3) as env:
    model = load_agent(env, train_freq=16).learn(20_000)
    observation, _ = env.reset()
    q = model.q_values(observation)
    print(f"first action: {env.unwrapped.get_action_meanings()[q.argmax()]}, Q-value {q.max():.2f}")
