import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from tests.helpers import CounterEnv

# Action 1 in the first state is rewarded two steps later.
EPISODES = [
    {
        "observations": np.float32([[1000, 0], [1000 + action, 1], [1000 + action, 2]]),
        "actions": [action, last_action],
        "rewards": [0, 100 * action],
        "terminations": [False, True],
    }
    for action in (0, 1)
    for last_action in (0, 1)
]


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_train_learns_from_demonstrations_before_any_step(algorithm, n_envs):
    model = algorithm("MlpPolicy", make_vec_env(CounterEnv, n_envs), policy_kwargs={"net_arch": [32]}, seed=0)
    model.add_demonstrations(EPISODES)
    model.train(400, 16)
    np.testing.assert_allclose(model.q_values(np.float32([1000, 0])), [0, 99], atol=5)
    assert model.num_timesteps == 0


def test_offline_training_updates_target_network():
    model = DuelingDoubleDQN("MlpPolicy", CounterEnv(), n_steps=1, policy_kwargs={"net_arch": [32]}, seed=0)
    model.add_demonstrations(EPISODES)
    model.train(500, 16)
    np.testing.assert_allclose(model.q_values(np.float32([1000, 0])), [0, 99], atol=5)


def test_demonstrations_beyond_capacity_raise():
    model = DuelingDoubleDQN("MlpPolicy", CounterEnv(), buffer_size=7)
    with pytest.raises(ValueError, match="buffer_size of 8, not 7"):
        model.add_demonstrations(EPISODES)
    assert model.replay_buffer.size() == 0
