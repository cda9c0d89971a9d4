"""Settings files, overrides and presets."""

ALGORITHMS = {"dueling_dqn": "DuelingDoubleDQN", "dueling_qrdqn": "DuelingDoubleQRDQN"}
DEFAULT_ENV = "DeadlyCorridor-v0"
