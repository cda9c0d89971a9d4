"""Run directories, and training, evaluating and exporting their agents."""
