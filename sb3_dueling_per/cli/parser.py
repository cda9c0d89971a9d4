"""The arguments of every subcommand. This module does not import torch, so that `--help` is fast."""

import argparse
import math
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from sb3_dueling_per.config import ALGORITHMS, DEFAULT_ENV
from sb3_dueling_per.config.parsing import parse_yaml

MAX_SEED = 2**31
_EXAMPLES = """examples:
  dueling-per watch                         watch the pretrained agent
  dueling-per train --minutes 5             train on Deadly Corridor
  dueling-per train CartPole-v1 --set gamma=0.98 --out runs/pole
  dueling-per train CartPole-v1 --seed 0 1 2 --eval-freq 2500
  dueling-per train --init-from pretrained --set skill=3 --steps 1e5
  dueling-per train --resume --out runs/pole
  dueling-per evaluate runs/pole --episodes 1000 --json
  dueling-per evaluate model.zip --env CartPole-v1
  dueling-per watch --saliency --video corridor.mp4
  dueling-per report runs/* --out report.html
  dueling-per export --onnx agent.onnx"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `dueling-per`."""
    parser = _Parser(
        prog="dueling-per",
        description="Train, evaluate and watch a dueling double DQN with prioritized replay.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('sb3-dueling-per')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("train", "train an agent, then evaluate it and write a report", _add_train_arguments),
        ("evaluate", "evaluate an agent on new episodes", _add_evaluate_arguments),
        ("watch", "render an agent's episodes, with its values and advantages", _add_watch_arguments),
        ("export", "write an agent as an ONNX model or as NumPy arrays", _add_export_arguments),
        ("report", "compare runs in one HTML file", _add_report_arguments),
    ):
        examples = "\n".join(line for line in _EXAMPLES.splitlines() if f"per {name} " in line or line.endswith(":"))
        add_arguments(
            subparsers.add_parser(
                name, help=summary, description=summary, epilog=examples, formatter_class=parser.formatter_class
            )
        )
    return parser


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", nargs="?", metavar="ENV", help=f"a Gymnasium id (default: {DEFAULT_ENV})")
    add("--out", type=Path, metavar="DIR", help="the run directory (default: a new one under runs/)")
    add("--seed", nargs="+", action=_SeedsAction, metavar="N", help="one run for each seed (default: 0)")
    parser.set_defaults(env_after_seeds=None)
    add("--jobs", type=_make_number_parser(1), metavar="N", help="seeds that train at once (default: one per core)")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=_make_number_parser(1), metavar="N", help="default: the preset's n_timesteps")
    budget.add_argument("--minutes", type=_make_number_parser(0.01, is_integer=False), metavar="M", help="wall-clock")
    _add_settings_arguments(parser)
    add("--algo", choices=ALGORITHMS, help="default: dueling_dqn")
    add("--init-from", metavar="PATH", help="fine-tune a run, a zoo run, a model file or `pretrained`")
    add("--resume", action="store_true", help="continue the run in --out (default: the latest under runs/)")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--tensorboard", action="store_true", help="also log to TensorBoard")
    add("--eval-freq", type=_make_number_parser(1), metavar="N", help="evaluate every N steps; keep best_model.zip")
    add("--eval-episodes", type=_make_number_parser(1, 10**6), metavar="N", help="for --eval-freq (default: 20)")
    add("--episodes", type=_make_number_parser(1, 10**6), default=200, metavar="N", help="for the final evaluation")
    _add_step_limit_argument(parser, "10,000")


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_agent_arguments(parser)
    _add_episode_arguments(parser, default_count=200, max_count=10**6)
    _add_step_limit_argument(parser, "10,000")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    _add_agent_arguments(parser)
    _add_episode_arguments(parser, default_count=3, max_count=1000)
    _add_step_limit_argument(parser, "1,000")
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif instead of opening a window")
    parser.add_argument("--saliency", action="store_true", help="show the saliency maps of the value and the advantage")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_agent_arguments(parser)
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("--onnx", type=Path, metavar="FILE", help="write the greedy policy as an ONNX model")
    output.add_argument("--weights", type=Path, metavar="FILE", help="write the online network as an .npz archive")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")


def _add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="a run, a zoo run or a model file (default: pretrained)"
    )
    parser.add_argument("--env", metavar="ID", help="a Gymnasium id (default: the one stored with the model)")
    _add_settings_arguments(parser)


def _add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", action="extend", nargs="+", type=_parse_override, default=[], metavar="KEY=VALUE", help="a setting")
    add("--conf-file", metavar="FILE", help="settings in rl_zoo3's format: a YAML file, a .py file or a module")


def _add_episode_arguments(parser: argparse.ArgumentParser, default_count: int, max_count: int) -> None:
    add, parse_count = parser.add_argument, _make_number_parser(1, max_count)
    add("--episodes", type=parse_count, default=default_count, metavar="N", help=f"default: {default_count}")
    add("--seed", type=_make_number_parser(0, MAX_SEED), default=0, metavar="N", help="selects the episodes")
    add("--skill", type=_make_number_parser(1, 5), metavar="N", help="Doom's skill, 1 to 5")


def _add_step_limit_argument(parser: argparse.ArgumentParser, default: str) -> None:
    description = f"truncate greedy episodes after N steps (default: the env's time limit, else {default})"
    parser.add_argument("--max-episode-steps", type=_make_number_parser(1), metavar="N", help=description)


class _SeedsAction(argparse.Action):
    """Parses the values of `--seed`. In `--seed 1 CartPole-v1`, the last value is the positional ENV."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if len(values) > 1 and values[-1][:1].isalpha() and namespace.env is None:
            *values, namespace.env_after_seeds = values
        try:
            namespace.seed = list(map(_make_number_parser(0, MAX_SEED), values))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _make_number_parser(low: float, high: float = math.inf, is_integer: bool = True) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and math.isfinite(value)) or (is_integer and not value.is_integer()):
            bounds = f"from {low} to {high}" if math.isfinite(high) else f"of at least {low}"
            raise argparse.ArgumentTypeError(
                f"expected {'an integer' if is_integer else 'a number'} {bounds}, not {text}"
            )
        return int(value) if is_integer else value

    return parse_number


def _parse_override(item: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in item.partition("="))
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {item!r}")
    try:
        return key, parse_yaml(f"[{text[1:-1]}]" if text.startswith("(") and text.endswith(")") else text, item)
    except ValueError as error:
        raise argparse.ArgumentTypeError(" ".join(str(error).split())) from None
