"""ViZDoom scenarios as preprocessed Gymnasium environments. Importing the package registers them."""

from typing import TYPE_CHECKING, Any

from doom_envs.registration import register_builtins, register_scenario

if TYPE_CHECKING:
    from doom_envs.vec_env import ThreadedVecEnv

__all__ = ["make_vec_env", "register_scenario"]

register_builtins()


def make_vec_env(env_id: str, n_envs: int = 1, seed: int | None = None, **env_kwargs: Any) -> ThreadedVecEnv:
    """Make an SB3 `VecEnv` with Monitor statistics, whose engines run between `step_async` and `step_wait`.

    :param env_id: A registered id, such as `"DeadlyCorridor-v0"`.
    :param n_envs: The number of engines.
    :param seed: Env `i` plays the episodes of a single env reset with `seed + i`.
    :param env_kwargs: Keyword arguments of `gym.make`.
    """
    from doom_envs.vec_env import ThreadedVecEnv  # loads SB3 and torch

    envs = ThreadedVecEnv.from_id(env_id, n_envs, env_kwargs)
    if seed is not None:
        envs.seed(seed)
    return envs
