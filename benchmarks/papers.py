"""The experiments of the three papers, on `DuelingDoubleDQN`. The tests run small versions."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from torch.nn import functional as F

from benchmarks.common import Result, ResultStore, format_table
from sb3_dueling_per import DuelingDoubleDQN, LossOutput
from sb3_dueling_per.algorithm.defaults import SWITCHES_OFF
from sb3_dueling_per.replay import PrioritizedSamples

SEEDS = range(5)
# Turning on one of the three ideas would select other defaults, so every setting that has one is pinned.
BASELINE_KWARGS: dict[str, Any] = SWITCHES_OFF | {
    **{"double_q": False, "dueling": False, "per_alpha": 0, "n_steps": 1, "device": "cpu"},
    **{"learning_rate": 1e-3, "batch_size": 32, "train_freq": 1, "gradient_steps": 1, "target_update_interval": 250},
    **{"exploration_fraction": 0.1, "exploration_final_eps": 1.0},
    "replay_buffer_kwargs": {"max_priority_decay": 1.0},
}
BASELINE_POLICY_KWARGS = {"net_arch": [64, 64], "layer_norm": False, "output_gain": 1, "optimizer_class": th.optim.Adam}

type Transition = tuple[int, int, float, int, bool]  # state, action, reward, next state, done


class _PolicyEvaluationDQN(DuelingDoubleDQN):
    """Bootstraps from `policy_actions[next_state]`, instead of from the greedy action. States are one-hot."""

    policy_actions: th.Tensor

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput:
        with th.no_grad():
            next_actions = self.policy_actions[batch.next_observations.argmax(dim=1), None]
            next_values = self.q_net_target(batch.next_observations).gather(1, next_actions)
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * next_values
        values = self.q_net(batch.observations).gather(1, batch.actions.long())
        return LossOutput(F.huber_loss(values, targets), (targets - values).detach().flatten())


def _create_model[M: DuelingDoubleDQN](
    algorithm: type[M], env: gym.Env, policy_kwargs: dict[str, Any], **kwargs: Any
) -> M:
    return algorithm("MlpPolicy", env, policy_kwargs=BASELINE_POLICY_KWARGS | policy_kwargs, **BASELINE_KWARGS | kwargs)


def _create_offline_model[M: DuelingDoubleDQN](
    algorithm: type[M], state_count: int, action_count: int, transitions: list[Transition], **kwargs: Any
) -> M:
    """Return a model with one-hot observations, whose replay buffer holds exactly `transitions`."""
    env: gym.Env = gym.Env()
    env.observation_space, env.action_space = spaces.Box(0, 1, (state_count,)), spaces.Discrete(action_count)
    model = _create_model(algorithm, env, buffer_size=len(transitions), **kwargs)
    model.set_logger(Logger(None, []))
    one_hot = np.eye(state_count, dtype=np.float32)[:, None]
    assert model.replay_buffer is not None
    for state, action, reward, next_state, done in transitions:
        model.replay_buffer.add(one_hot[state], one_hot[next_state], *map(np.array, ([action], [reward], [done])), [{}])
    return model


def _train_one_interval(model: DuelingDoubleDQN, true_q_values: np.ndarray) -> float:
    """Train until the next target update. Return the mean squared error in the states that `true_q_values` covers."""
    model.train(model.target_update_interval, model.batch_size)
    observations = np.eye(len(true_q_values), *model.observation_space.shape or (), dtype=np.float32)
    return float(np.mean((model.q_values(observations) - true_q_values) ** 2))


def count_cliffwalk_updates(state_count: int, is_prioritized: bool, seed: int) -> int:
    """Schaul et al.: the updates until Q converges, on a chain that rewards 1 of `2**state_count` action sequences."""
    transitions: list[Transition] = []
    for state in range(state_count):  # the transitions of every action sequence, executed once
        correct_action, is_last = state % 2, state == state_count - 1
        correct_transition = (state, correct_action, float(is_last), (state + 1) % state_count, is_last)
        transitions += [correct_transition, (state, 1 - correct_action, 0.0, 0, True)] * 2 ** (state_count - state - 1)
    gamma, states, true_q_values = 1 - 1 / state_count, np.arange(state_count), np.zeros((state_count, 2))
    true_q_values[states, states % 2] = gamma ** states[::-1]
    kwargs = {"gamma": gamma, "learning_rate": 0.25, "batch_size": 1, "target_update_interval": 10, "seed": seed}
    kwargs |= {"per_alpha": float(is_prioritized), "per_beta": 0, "per_eps": 1e-4}
    policy_kwargs = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = _create_offline_model(DuelingDoubleDQN, state_count, 2, transitions, policy_kwargs=policy_kwargs, **kwargs)
    model.q_net.q_net[0].bias.requires_grad_(False).zero_()  # type: ignore[union-attr, operator]
    update_count = model.target_update_interval
    while _train_one_interval(model, true_q_values) > 1e-3:
        update_count += model.target_update_interval
    return update_count


def compute_corridor_error(action_count: int, dueling: bool, seed: int, update_count: int = 1000) -> float:
    """Wang et al.: the squared error of Q in three joined corridors, where all but four actions are no-ops.

    As in the paper, a fixed policy is evaluated on its own transitions: here the optimal policy, with 5% random
    actions in the replay buffer. The error is the mean over the updates.
    """
    cells = [(0, y) for y in range(10)] + [(x, 9) for x in range(1, 51)] + [(51, y) for y in range(9, 19)]
    offsets = [(0, 1), (0, -1), (1, 0), (-1, 0), *[(0, 0)] * (action_count - 4)]
    states, goal, gamma = {cell: state for state, cell in enumerate(cells)}, len(cells) - 1, 0.97
    next_states = np.array([[states.get((x + dx, y + dy), states[x, y]) for dx, dy in offsets] for x, y in cells[:-1]])
    true_q_values = gamma ** (goal - next_states)
    transitions = [
        (state, action, float(next_state == goal), int(next_state), bool(next_state == goal))
        for (state, action), next_state in np.ndenumerate(next_states)
    ]
    transitions += [each for each in transitions if each[3] == each[0] + 1] * 19 * action_count
    kwargs = {"gamma": gamma, "target_update_interval": 5, "policy_kwargs": {"net_arch": [50, 50]}, "seed": seed}
    model = _create_offline_model(
        _PolicyEvaluationDQN, len(cells), action_count, transitions, dueling=dueling, **kwargs
    )
    model.policy_actions = th.tensor([*true_q_values.argmax(axis=1), 0])
    interval_count = update_count // model.target_update_interval
    return float(np.mean([_train_one_interval(model, true_q_values) for _ in range(interval_count)]))


class _GaussianRewardEnv(gym.Env):
    """Ten actions whose rewards are standard normal, for 20 steps. Every policy's expected return is 0."""

    observation_space, action_space = spaces.Box(0, 1, (20,)), spaces.Discrete(10)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._step_count = 0
        return np.eye(1, 20, dtype=np.float32)[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._step_count += 1
        observation = np.eye(1, 20, self._step_count, np.float32)[0]
        return observation, self.np_random.normal(), self._step_count == 20, False, {}


def compute_overestimation(double_q: bool, seed: int, step_count: int = 10_000) -> float:
    """van Hasselt et al.: the estimated value of the initial state, whose true value is 0."""
    kwargs = {"learning_rate": 3e-3, "train_freq": 2, "double_q": double_q, "seed": seed}
    model = _create_model(DuelingDoubleDQN, _GaussianRewardEnv(), {}, **kwargs).learn(step_count)
    return float(model.q_values(_GaussianRewardEnv().reset()[0]).max())


def _compare_settings(experiment: Callable[..., float], *args: int) -> Result:
    switches = {"without": False, "with": True}
    return {key: [experiment(*args, is_enabled, seed) for seed in SEEDS] for key, is_enabled in switches.items()}


def measure_section(store: ResultStore) -> None:
    for state_count in (4, 6, 8):
        name = f"Blind Cliffwalk, {state_count} states: updates, without and with priorities"
        store.measure_run(name, _compare_settings, count_cliffwalk_updates, state_count)
    for action_count in (5, 10, 20):
        name = f"Corridor, {action_count} actions: squared error, without and with dueling"
        store.measure_run(name, _compare_settings, compute_corridor_error, action_count)
    name = "Expected return where the true one is 0, without and with double-Q"
    store.measure_run(name, _compare_settings, compute_overestimation)


def _format_range(values: list[float]) -> str:
    format_spec = ",.0f" if max(values) >= 100 else ".2g"
    return f"{np.median(values):{format_spec}} ({min(values):{format_spec}} to {max(values):{format_spec}})"


def format_section(results: dict[str, Result]) -> str:
    rows = [
        [name, len(result["with"]), _format_range(result["without"]), _format_range(result["with"]), result["commit"]]
        for name, result in results.items()
    ]
    return format_table(["experiment", "seeds", "without", "with", "commit"], rows)
