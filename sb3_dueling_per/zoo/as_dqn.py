"""With `--gym-packages sb3_dueling_per.zoo.as_dqn`, rl_zoo3's `--algo dqn` and `--algo qrdqn` select our classes."""

from sb3_dueling_per.zoo.manager import install_plugin

install_plugin({"dqn": "dueling_dqn", "qrdqn": "dueling_qrdqn"})
