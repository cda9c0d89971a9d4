"""The env settings that change a model's inputs or actions, although the spaces stay equal."""

from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize


def get_env_metadata(env: VecEnv) -> dict[str, Any]:
    return env.get_attr("metadata", 0)[0] if env.has_attr("metadata") else {}


def read_env_signature(env: VecEnv) -> dict[str, Any]:
    """`metadata["signature"]`, the frame skip of a Gymnasium id, and whether `VecNormalize` scales observations."""
    signature = dict(get_env_metadata(env).get("signature", {}))
    # A spec may hold lambdas, which another process could not send.
    spec = env.unwrapped.envs[0].unwrapped.spec if isinstance(env.unwrapped, DummyVecEnv) else None
    spec_kwargs = getattr(spec, "kwargs", {})
    signature |= {name: spec_kwargs[name] for name in ("frameskip", "frame_skip") if name in spec_kwargs}
    normalizer = unwrap_vec_normalize(env)
    signature["VecNormalize.norm_obs"] = normalizer is not None and bool(normalizer.norm_obs)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in signature.items()}


def check_env_signature(expected: dict[str, Any], actual: dict[str, Any]) -> None:
    """Raise `ValueError` if a key that both have differs."""
    if names := [name for name in expected if actual.get(name, expected[name]) != expected[name]]:
        trained, given = (", ".join(f"{name}={each[name]!r}" for name in names) for each in (expected, actual))
        raise ValueError(
            f"The model was trained with {trained}, but this env has {given}. Create the env as in training; to accept "
            f"the difference, pass env_signature={{}} to load"
        )
