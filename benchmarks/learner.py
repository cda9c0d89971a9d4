"""`learn` and `predict` beside the DQNs of SB3 and SBX, with the same network, batch size and update frequency."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch.utils.flop_counter import FlopCounterMode

import doom_envs
from benchmarks.common import (
    CORRIDOR,
    NOT_MEASURED,
    PLATFORM_HEADER,
    Result,
    ResultStore,
    format_platform,
    format_ratio,
    format_table,
    make_learn_job,
    measure_throughput,
)
from benchmarks.synthetic_env import SyntheticEnv
from sb3_dueling_per import CompactCNN, DuelingDoubleDQN, LossOutput
from sb3_dueling_per.config import settings
from sb3_dueling_per.replay import PrioritizedSamples

SHARED_KWARGS = {
    **{"train_freq": 4, "gradient_steps": 1, "buffer_size": 20_000, "learning_starts": 100, "seed": 0},
    **{"exploration_fraction": 0.001, "exploration_final_eps": 0.05},
}
VECTOR_ENV_CASE_NAME = "corridor preset, vector env"
PREDICT_CALL_COUNT = 300


class CustomLossDQN(DuelingDoubleDQN):
    """Computes the default loss through an override, which selects the PyTorch learner."""

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput:
        return super().compute_loss(batch)


class Case(NamedTuple):
    """A comparison on a single env."""

    make_env: Callable[[], gym.Env]
    net_arch: list[int]
    batch_size: int
    steps_per_round: int
    policy: str = "MlpPolicy"
    algorithm: type[DuelingDoubleDQN] = DuelingDoubleDQN
    noisy: bool = False
    activation_fn: type[th.nn.Module] = th.nn.ReLU
    train_freq: int = 4
    gradient_steps: int = 1
    has_sbx_peer: bool = False


def _make_dict_cartpole() -> gym.Env:
    return gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1"), flatten=False)


def _make_blackjack() -> gym.Env:
    env = gym.make("Blackjack-v1")
    space = gym.spaces.MultiDiscrete([part.n for part in env.observation_space])
    return gym.wrappers.TransformObservation(env, np.array, space)


def _make_binary_taxi() -> gym.Env:
    """Taxi, whose observation is the nine bits of its state's index."""
    space = gym.spaces.MultiBinary(9)
    return gym.wrappers.TransformObservation(
        gym.make("Taxi-v4"), lambda state: np.int8(state >> np.arange(9) & 1), space
    )


_SMALL_CASE = Case(partial(gym.make, "CartPole-v1"), [64, 64], 32, 1500)
_LARGE_CASE = Case(partial(gym.make, "CartPole-v1"), [256, 256], 128, 1000)
CASES = {
    "CartPole, 64x64, batch 32": _SMALL_CASE._replace(has_sbx_peer=True),
    "CartPole, 256x256, batch 128": _LARGE_CASE._replace(has_sbx_peer=True),
    "CartPole, 256x256, batch 64, 128 updates every 256 steps": _LARGE_CASE._replace(
        batch_size=64, steps_per_round=1024, train_freq=256, gradient_steps=128, has_sbx_peer=True
    ),
    "LunarLander, 64x64, batch 32": _SMALL_CASE._replace(make_env=partial(gym.make, "LunarLander-v3")),
    "LunarLander, 256x256, batch 128": _LARGE_CASE._replace(make_env=partial(gym.make, "LunarLander-v3")),
    "Taxi-v4, 64x64, batch 32": _SMALL_CASE._replace(make_env=partial(gym.make, "Taxi-v4")),
    "`Dict` observations, 64x64, batch 32": _SMALL_CASE._replace(
        make_env=_make_dict_cartpole, policy="MultiInputPolicy"
    ),
    "`MultiDiscrete` observations (Blackjack), 64x64, batch 32": _SMALL_CASE._replace(make_env=_make_blackjack),
    "`MultiBinary` observations (Taxi), 64x64, batch 32": _SMALL_CASE._replace(make_env=_make_binary_taxi),
    "`Tanh`: CartPole, 64x64, batch 32": _SMALL_CASE._replace(activation_fn=th.nn.Tanh),
    "noisy layers, which SB3 lacks: CartPole, 64x64, batch 32": _SMALL_CASE._replace(noisy=True),
    "4,000 actions, 64x64, batch 32": Case(lambda: SyntheticEnv(gym.spaces.Discrete(4000)), [64, 64], 32, 400),
    "`compute_loss` overridden: CartPole, 64x64, batch 32": _SMALL_CASE._replace(algorithm=CustomLossDQN),
    "`compute_loss` overridden: CartPole, 256x256, batch 128": _LARGE_CASE._replace(algorithm=CustomLossDQN),
    "corridor, NatureCNN on 4x84x84, batch 32": Case(
        partial(gym.make, CORRIDOR, frame_size=(84, 84), frame_stack=4), [], 32, 120, "CnnPolicy"
    ),
}


def _make_predict_job(model: DQN) -> Callable[[], int]:
    observation = model.observation_space.sample()
    return lambda: len([model.predict(observation, deterministic=True) for _ in range(PREDICT_CALL_COUNT)])


def _count_flops_per_step(model: DuelingDoubleDQN) -> float:
    """The floating-point operations of the updates' matrix products and convolutions, per transition."""
    with FlopCounterMode(display=False) as counter:
        model.compute_loss(model.replay_buffer.sample(model.batch_size)).loss.backward()
    return counter.get_total_flops() * model.gradient_steps / (model.train_freq.frequency * model.n_envs)


def _multiply_matrices(size: int = 1024, count: int = 8) -> int:
    """Run large float32 products on all cores, and return their floating-point operations."""
    matrix = np.ones((size, size), np.float32)
    for _ in range(count):
        np.matmul(matrix, matrix)
    return 2 * size**3 * count


def _compare_models(model: DuelingDoubleDQN, peers: dict[str, DQN], steps_per_round: int) -> Result:
    """Return the rates of `model` as "ours", and those of the fastest of `peers` as "peer"."""
    jobs = {name: make_learn_job(each, steps_per_round) for name, each in ({"ours": model} | peers).items()}
    learn_rates = measure_throughput(jobs | ({"flops": _multiply_matrices} if model.device.type == "cpu" else {}))
    limits = {"limit": learn_rates.pop("flops") / _count_flops_per_step(model)} if "flops" in learn_rates else {}
    fastest_name = max(peers, key=learn_rates.__getitem__)
    predict_jobs = {"ours": _make_predict_job(model), "peer": _make_predict_job(peers[fastest_name])}
    return limits | {
        "learn": learn_rates | {"peer": learn_rates[fastest_name]},
        "peer": fastest_name,
        "predict": measure_throughput(predict_jobs),
        "backend": model.active_backend,
        "threads": th.get_num_threads(),
    }


def measure_single_env(case: Case, device: str) -> Result:
    kwargs: dict[str, Any] = SHARED_KWARGS | {"batch_size": case.batch_size, "device": device}
    kwargs |= {"train_freq": case.train_freq, "gradient_steps": case.gradient_steps}
    policy_kwargs = {"net_arch": case.net_arch, "activation_fn": case.activation_fn}
    with case.make_env() as env, case.make_env() as peer_env, ExitStack() as exit_stack:
        own_kwargs = kwargs | {"noisy": case.noisy, "policy_kwargs": policy_kwargs | {"layer_norm": False}}
        model = case.algorithm(case.policy, env, **own_kwargs)
        peers = {"SB3": DQN(case.policy, peer_env, policy_kwargs=policy_kwargs, **kwargs)}
        if case.has_sbx_peer and device == "cpu":  # the `peers` group has JAX's CPU build
            import sbx

            sbx_env = exit_stack.enter_context(case.make_env())
            peers["SBX"] = sbx.DQN(case.policy, sbx_env, policy_kwargs={"net_arch": case.net_arch}, **kwargs)
        return _compare_models(model, peers, case.steps_per_round)


def measure_vector_env(device: str, steps_per_round: int = 3200) -> Result:
    preset = settings.build_kwargs(settings.read_settings(CORRIDOR, "dueling_dqn"))
    kwargs = SHARED_KWARGS | {"batch_size": preset["batch_size"], "train_freq": preset["train_freq"], "device": device}
    policy_kwargs = {"features_extractor_class": CompactCNN, "net_arch": []}
    make_env, n_envs, peers = partial(gym.make, f"doom_envs:{CORRIDOR}"), preset["n_envs"], {}
    with ExitStack() as exit_stack:
        envs = exit_stack.enter_context(closing(doom_envs.make_vec_env(CORRIDOR, n_envs)))
        model = DuelingDoubleDQN("CnnPolicy", envs, policy_kwargs=policy_kwargs | {"layer_norm": False}, **kwargs)
        for vec_env_class in (DummyVecEnv, SubprocVecEnv):
            peer_envs = exit_stack.enter_context(closing(make_vec_env(make_env, n_envs, vec_env_cls=vec_env_class)))
            name = f"SB3, `{vec_env_class.__name__}`"
            peers[name] = DQN("CnnPolicy", peer_envs, policy_kwargs=policy_kwargs, **kwargs)
        return _compare_models(model, peers, steps_per_round)


def measure_section(store: ResultStore, device: str = "cpu") -> None:
    store.measure_run(VECTOR_ENV_CASE_NAME, measure_vector_env, device)
    for name, case in CASES.items():
        store.measure_run(name, measure_single_env, case, device)


def format_section(results: dict[str, Result]) -> str:
    rows = []
    for name in (VECTOR_ENV_CASE_NAME, *CASES):
        rows.append(row := [name])
        if (result := results.get(name)) is None:
            row.append(NOT_MEASURED)
            continue
        row.append(result.get("peer", "SB3"))
        for rates in (result["learn"], result["predict"]):
            row += [rates["ours"], rates["peer"], format_ratio(rates["ours"], rates["peer"])]
        row.append(f"{result['learn']['ours'] / result['limit']:.0%}" if "limit" in result else "")
        row += [result.get("backend", ""), result.get("threads", ""), *format_platform([result])]
    header = ["", "faster peer", "`learn`, steps/s", "peer", "ratio", "`predict`, calls/s", "peer", "ratio"]
    return format_table([*header, "of the arithmetic limit", "backend", "threads", *PLATFORM_HEADER], rows)
