# Deadly Corridor from the map's own reward, with no bonus for kills:
#   dueling-per train --conf-file examples/unshaped.yml
# The other settings are the defaults for small images, which normalize the rewards.
DeadlyCorridor-v0:
  policy: CnnPolicy
  env_kwargs:
    reward: scenario
    hud: true  # unless health is visible, damage has no cost until the death that it causes much later
    crop: [42, 114]
    screen: rgb  # in gray, the HUD's red digits match their background
  n_timesteps: !!float 1e6
  n_envs: 16
  buffer_size: 60000
  learning_starts: 1000
  train_freq: 1
  n_steps: 8  # a kill pays only through the distance that follows it
  truncate_returns: false
  target_update_interval: 250
  exploration_temperature: lin_0.04_0.005
  advantage_learning: 0.9
  per_alpha: 0.3
  per_beta: lin_0.8_1
