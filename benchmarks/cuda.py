"""The `learner` section on a GPU, and updates per second of large networks. Without a GPU, it measures nothing."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN

from benchmarks import learner
from benchmarks.common import (
    CORRIDOR,
    PLATFORM_HEADER,
    Result,
    ResultStore,
    format_platform,
    format_ratio,
    format_table,
    measure_throughput,
)
from examples.impala import ImpalaCNN
from sb3_dueling_per import DuelingDoubleDQN

BACKENDS = ("torch", "cuda_graph")
UPDATES_PER_ROUND = 100
UPDATE_CASES = {
    "NatureCNN, batch 32": (NatureCNN, 32),
    "NatureCNN, batch 256": (NatureCNN, 256),
    "Impala, batch 256": (ImpalaCNN, 256),
}


def _make_update_job(model: DQN) -> Callable[[], int]:
    def run_updates() -> int:
        model.train(UPDATES_PER_ROUND, model.batch_size)
        th.cuda.synchronize()
        return UPDATES_PER_ROUND

    return run_updates


def measure_update_rates(extractor_class: type[BaseFeaturesExtractor], batch_size: int) -> Result:
    kwargs: dict[str, Any] = learner.SHARED_KWARGS | {"batch_size": batch_size, "device": "cuda"}
    kwargs["policy_kwargs"] = {"features_extractor_class": extractor_class, "net_arch": []}
    with gym.make(CORRIDOR, frame_size=(84, 84), frame_stack=4) as env:
        models = {backend: DuelingDoubleDQN("CnnPolicy", env, backend=backend, **kwargs) for backend in BACKENDS}
        models["SB3"] = DQN("CnnPolicy", env, **kwargs)
        rates = measure_throughput({name: _make_update_job(model.learn(2000)) for name, model in models.items()})
    return rates | {"gpu": th.cuda.get_device_name()}


def measure_section(store: ResultStore) -> None:
    if th.cuda.is_available():
        learner.measure_section(store, "cuda")
        for name, case in UPDATE_CASES.items():
            store.measure_run(name, measure_update_rates, *case)


def format_section(results: dict[str, Result]) -> str:
    if not results:
        return "No result of this command is stored."
    rows = [
        [
            name,
            rates["SB3"],
            *(f"{rates[backend]:,.0f} ({format_ratio(rates[backend], rates['SB3'])})" for backend in BACKENDS),
            rates["gpu"],
            *format_platform([rates]),
        ]
        for name, rates in results.items()
        if name in UPDATE_CASES
    ]
    header = ["updates/s on 4x84x84", "SB3", *(f"`{backend}`" for backend in BACKENDS), "GPU", *PLATFORM_HEADER]
    return f"{learner.format_section(results)}\n\n{format_table(header, rows)}"
