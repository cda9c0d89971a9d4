"""The log directories of a run, and the learning curve that they contain."""

import csv
from contextlib import suppress
from pathlib import Path

LOGS_DIRECTORY = "logs"
STEPS, MINUTES = "time/total_timesteps", "time/minutes"
SCORE, SUCCESS_RATE = "rollout/score", "rollout/success_rate"
EVAL_SCORE, EVAL_SUCCESS_RATE = "eval/score", "eval/success_rate"

type Curve = list[dict[str, float]]


def create_log_directory(run_directory: Path) -> Path:
    """Create `logs/NNNN` with the next number. SB3's CSV writer truncates its file, so each resume needs its own."""
    parent = run_directory / LOGS_DIRECTORY
    number = max((int(path.name) for path in parent.glob("*") if path.name.isdecimal()), default=-1) + 1
    (directory := parent / f"{number:04d}").mkdir(parents=True)
    return directory


def read_learning_curve(run_directory: Path) -> Curve:
    """Return one row per logged step count, without the rows that a resume from an earlier checkpoint superseded."""
    curve: Curve = []
    for path in sorted((run_directory / LOGS_DIRECTORY).glob("*/progress.csv")):
        rows: dict[float, dict[str, float]] = {}
        complete_lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
        for row in map(_parse_numbers, csv.DictReader(complete_lines)):
            if STEPS in row:
                rows.setdefault(row[STEPS], {}).update(row)
        if rows:
            first_step = min(rows)
            curve = [*(row for row in curve if row[STEPS] < first_step), *rows.values()]
    return curve


def _parse_numbers(row: dict[str, str]) -> dict[str, float]:
    numbers = {}
    for key, text in row.items():
        with suppress(TypeError, ValueError):  # an empty cell, or text that a user's callback logged
            numbers[key] = float(text)
    return numbers
