"""The plug-in for rl_zoo3. It needs the `zoo` extra."""
