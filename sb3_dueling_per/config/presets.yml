# Tuned settings, in rl_zoo3's format. docs/benchmarks.md says which have been measured.

DeadlyCorridor-v0: &corridor
  policy: CnnPolicy
  n_timesteps: !!float 1.6e6
  n_envs: 16
  learning_rate: lin_1.5e-3
  buffer_size: 60000
  learning_starts: 1000
  batch_size: 64
  train_freq: 1
  gamma: 0.985
  n_steps: 3
  target_update_interval: 32
  exploration_fraction: 0.005
  exploration_final_eps: 0.007
  exploration_temperature: lin_0.07_0.02
  advantage_learning: 0.9
  per_alpha: 0.3
  per_beta: lin_0.8_1
  truncate_returns: false
  normalize_rewards: false  # the env scales them
  replay_buffer_kwargs: {max_priority_decay: 1.0}

DoomBasic-v0: &doom
  <<: *corridor
  n_timesteps: !!float 4e4
  learning_rate: lin_1e-3
  buffer_size: 100000
  gamma: 0.99
  n_steps: 5
  target_update_interval: 500
  exploration_fraction: 0.05
  exploration_final_eps: 0.005
  exploration_temperature: lin_0.05_0.02

HealthGathering-v0:
  <<: *doom
  n_timesteps: !!float 1.5e5
  exploration_final_eps: 0.03

DefendCenter-v0: &aiming
  <<: *doom
  n_timesteps: !!float 7.5e5
  env_kwargs:
    frame_skip: 2  # finer turns
    frame_size: [36, 160]  # full resolution: a monster is a few pixels wide
  gamma: 0.97  # a longer horizon adds more noise than signal to the value of a shot
  target_update_interval: 250
  exploration_fraction: 0.025
  exploration_temperature: lin_0.03_0.005
  per_alpha: 0.15

DefendLine-v0:
  <<: *aiming
  n_timesteps: !!float 6e5
  env_kwargs:
    frame_skip: 2
    crop: [42, 78]
    frame_size: [36, 160]
    reward: {damage: 0.05, health_lost: -0.03}  # later monsters take several hits
  exploration_fraction: 0.01
  exploration_temperature: lin_0.04_0.005

HealthGatheringSupreme-v0:
  <<: *doom
  n_timesteps: !!float 6e5
  env_kwargs:
    frame_stack: 1
    # No NOOP: it repeats the observation, so a greedy agent that selects it once stands until it dies.
    actions: [MOVE_FORWARD, MOVE_FORWARD+TURN_LEFT, MOVE_FORWARD+TURN_RIGHT, TURN_RIGHT]
    reward: {health_gained: 8, health_lost: -8, death: 100}  # cancels the death penalty: health is not visible
  buffer_size: 300000
  gamma: 0.98
  n_steps: 8
  target_update_interval: 250
  exploration_fraction: 0.01
  exploration_temperature: lin_0.03_0.005
  per_alpha: 0.15
  policy_kwargs: {features_extractor_kwargs: {features_dim: 192, channels: [32, 32]}}

DoomDeathmatch-v0:
  <<: *doom
  n_timesteps: !!float 4e5
  env_kwargs:
    buttons: [MOVE_FORWARD, MOVE_BACKWARD, TURN_LEFT, TURN_RIGHT, ATTACK, SPEED]
    frame_skip: 6
    frame_stack: 1
    screen: rgb
  n_steps: 10
  target_update_interval: 200
  exploration_fraction: 0.015
  exploration_temperature: lin_0.03_0.01

TakeCover-v0: &long
  <<: *doom
  n_timesteps: !!float 4e5
  exploration_fraction: 0.015
doom: *long  # any other Doom id, also your own map; not tuned

MyWayHome-v0:
  <<: *long
  n_timesteps: !!float 1e6
  env_kwargs: {frame_skip: 8, frame_stack: 1}  # the only reward is at the end of a long walk
  gamma: 0.98
  n_steps: 10
  target_update_interval: 200
  exploration_final_eps: 0.05
  exploration_temperature: 0.005
  advantage_learning: 0.5
  per_alpha: 0.5

PredictPosition-v0:
  <<: *long
  n_steps: 10
  target_update_interval: 200
  exploration_temperature: lin_0.02_0.005
  advantage_learning: 0.5

atari: &atari
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  n_timesteps: !!float 1e6
  n_envs: 8
  learning_rate: lin_1e-3
  buffer_size: 200000
  learning_starts: 5000
  batch_size: 32
  train_freq: 1
  n_steps: 5
  target_update_interval: 1000
  exploration_fraction: 0.05
  exploration_final_eps: 0.01
  exploration_temperature: 0.02
  advantage_learning: 0.9
  truncate_returns: false
  normalize_rewards: false  # the wrapper clips them
  replay_buffer_kwargs: {max_priority_decay: 1.0}
  # On a CPU, an update takes a sixth of NatureCNN's time.
  policy_kwargs: >-
    dict(features_extractor_class=CompactCNN, features_extractor_kwargs=dict(patch=(4, 4), features_dim=128), net_arch=[])

ALE/Pong-v5:
  <<: *atari
  frame_stack: 2
  gamma: 0.98
  n_steps: 8  # a point comes long after the hit that wins it
  target_update_interval: 64
  exploration_fraction: 0.015
  exploration_temperature: 0.005
  advantage_learning: 0.8
  per_alpha: 0.6
  huber_delta: 100
  policy_kwargs: >-
    dict(features_extractor_class=CompactCNN, features_extractor_kwargs=dict(patch=(4, 4), features_dim=64), net_arch=[])

# Any other env gets the class's defaults, and the policy for its kind of observation.
default:
  n_timesteps: !!float 1e5
