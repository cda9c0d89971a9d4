"""Steps `env-vizdoom-turbo` for the `envs` section. It ships a fork of `vizdoom`, so it has its own interpreter.

The argument is JSON with keywords of its vector env. Each input line is a step count, which is echoed when it has run.
"""

import json
import sys

import numpy as np
from env_vizdoom_turbo import EnvViZDoomTurboVecEnv


def main() -> None:
    envs = EnvViZDoomTurboVecEnv(
        "VizdoomDeadlyCorridor-v1", use_restricted_actions="discrete", frame_stack=1, **json.loads(sys.argv[1])
    )
    generator = np.random.default_rng(0)
    envs.reset(seed=0)
    for line in sys.stdin:
        for actions in generator.integers(envs.single_action_space.n, size=(int(line) // envs.num_envs, envs.num_envs)):
            _, _, terminated, truncated, _ = envs.step(actions)
            if (dones := terminated | truncated).any():
                envs.reset(options={"reset_mask": dones})
        print(line, end="", flush=True)
    envs.close()


if __name__ == "__main__":
    main()
