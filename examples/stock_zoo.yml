# Lets rl_zoo3's own PPO, DQN and QR-DQN train on the Doom environments, with their default settings:
#   python -m rl_zoo3.train --algo ppo --env DeadlyCorridor-v0 --gym-packages doom_envs --conf-file examples/stock_zoo.yml
default:
  policy: CnnPolicy
  n_envs: 8
  n_timesteps: !!float 1e6
