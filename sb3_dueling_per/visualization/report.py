"""Compares runs in one self-contained HTML file."""

import base64
import io
import json
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from sb3_dueling_per.config.expressions import PYTHON_CONFIG_KEY
from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.evaluation import Result, aggregate_results, read_result
from sb3_dueling_per.experiments.logs import (
    EVAL_SCORE,
    EVAL_SUCCESS_RATE,
    MINUTES,
    SCORE,
    STEPS,
    SUCCESS_RATE,
    Curve,
    read_learning_curve,
)
from sb3_dueling_per.experiments.run_directory import RunConfig
from sb3_dueling_per.files import write_text
from sb3_dueling_per.visualization.charts import COLORS, plot_curves
from sb3_dueling_per.visualization.renderer import EpisodeRenderer
from sb3_dueling_per.visualization.video import record_video

VIDEO_SECONDS = 20
# Each chart's title, its x column, and the line style of each y column.
_CHARTS = (
    ("Greedy score against steps", STEPS, {EVAL_SCORE: "-"}),
    ("Greedy success rate against steps", STEPS, {EVAL_SUCCESS_RATE: "-"}),
    ("Score against steps", STEPS, {SCORE: "-"}),
    ("Score against minutes", MINUTES, {SCORE: "-"}),
    ("Success rate against steps", STEPS, {SUCCESS_RATE: "-"}),
    ("Success rate against minutes", MINUTES, {SUCCESS_RATE: "-"}),
    ("Loss", STEPS, {"train/loss": "-"}),
    ("Q at the start (solid) and true return (dashed)", STEPS, {"rollout/first_q": "-", "rollout/true_return": "--"}),
    (
        "Priorities: median, 5th and 95th percentile",
        STEPS,
        {"replay/priority_5": ":", "replay/priority_50": "-", "replay/priority_95": ":"},
    ),
)


@dataclass
class _RunRecord:
    directory: Path
    name: str
    config: RunConfig
    curve: Curve
    results: dict[str, Result]  # by model file name


def write_video_and_report(directory: Path) -> None:
    """Write `video.mp4`, if the env can render, and `report.html` in the run directory `directory`."""
    agent = Agent.load(directory)
    with closing(agent.make_evaluation_env(1)) as envs:
        can_render = "rgb_array" in envs.get_attr("metadata")[0].get("render_modes", [])
    try:
        if can_render:
            renderer = EpisodeRenderer(agent, 1, max_episode_steps=RunConfig.load(directory).max_episode_steps)
            record_video(renderer, directory / run_directory.VIDEO_FILE, VIDEO_SECONDS)
    finally:
        write_report([directory], directory / run_directory.REPORT_FILE)


def write_report(directories: list[Path], path: Path) -> None:
    """Write a report to `path`. Runs that differ only in their seed form one group.

    :param directories: Run directories and multi-seed directories.
    :param path: The HTML file.
    """
    runs = [run.resolve() for directory in directories for run in run_directory.list_runs(directory)]
    records_by_settings: dict[str, list[_RunRecord]] = {}
    for record in map(_read_record, dict.fromkeys(runs)):
        records_by_settings.setdefault(json.dumps(_get_settings(record.config), sort_keys=True), []).append(record)
    groups = [_create_group(*pair) for pair in zip(records_by_settings.values(), cycle(COLORS), strict=False)]
    keys = list(dict.fromkeys(key for group in groups for key in group["settings"] if key != PYTHON_CONFIG_KEY))
    differing_keys = [key for key in keys if len({repr(group["settings"].get(key)) for group in groups}) > 1]
    charts = {title: chart for title, x, styles in _CHARTS if (chart := _render_chart(groups, x, styles))}
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")
    write_text(path, template.render(groups=groups, keys=keys, differing_keys=differing_keys, charts=charts))


def _read_record(directory: Path) -> _RunRecord:
    is_seed_directory = directory.name.startswith(run_directory.SEED_DIRECTORY_PREFIX)
    name = f"{directory.parent.name}/{directory.name}" if is_seed_directory else directory.name
    paths = {model_name: directory / result_name for model_name, result_name in run_directory.RESULT_FILES.items()}
    results = {model_name: result for model_name, path in paths.items() if (result := read_result(path))}
    return _RunRecord(directory, name, RunConfig.load(directory), read_learning_curve(directory), results)


def _create_group(records: list[_RunRecord], color: str) -> dict[str, Any]:
    aggregates = {}
    for model_name in run_directory.RESULT_FILES:
        if len(results := [record.results[model_name] for record in records if model_name in record.results]) > 1:
            aggregates[model_name] = aggregate_results(results)
    video_path = records[0].directory / run_directory.VIDEO_FILE
    video = base64.b64encode(video_path.read_bytes()).decode() if video_path.is_file() else None
    settings = _get_settings(records[0].config)
    return {"records": records, "aggregates": aggregates, "color": color, "settings": settings, "video": video}


def _get_settings(config: RunConfig) -> dict[str, Any]:
    settings = {"env": config.env_id, "algo": config.algo} | config.settings
    if config.minutes is not None:
        settings["n_timesteps"] = f"{config.minutes:g} minutes"
    optional_names = ("init_from", "eval_freq", "max_episode_steps")
    return settings | {name: value for name in optional_names if (value := getattr(config, name)) is not None}


def _render_chart(groups: list[dict[str, Any]], x: str, styles: dict[str, str]) -> str | None:
    figure = Figure(figsize=(5.4, 3), layout="constrained")
    axes = figure.add_subplot()
    has_data = [
        plot_curves(axes, [record.curve for record in group["records"]], x, y, group["color"], linestyle=style)
        for group in groups
        for y, style in styles.items()
    ]
    if not any(has_data):
        return None
    figure.savefig(svg := io.BytesIO(), format="svg")
    return base64.b64encode(svg.getvalue()).decode()
