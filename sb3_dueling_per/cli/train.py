"""`dueling-per train`"""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.evaluation import aggregate_results, evaluate_run, format_result, read_result
from sb3_dueling_per.experiments.processes import ProcessPool
from sb3_dueling_per.experiments.run_creation import create_run, prepare_resume
from sb3_dueling_per.experiments.training import train_run

_STORED_ARGUMENTS = ("algo", "conf_file", "minutes", "init_from", "eval_freq", "eval_episodes", "max_episode_steps")


def main(args: argparse.Namespace) -> int:
    kwargs = {name: value for name in _STORED_ARGUMENTS if (value := getattr(args, name)) is not None}
    kwargs |= {"seeds": args.seed, "overrides": ({"n_timesteps": args.steps} if args.steps else {}) | dict(args.set)}
    if args.resume:
        directory = prepare_resume(args.out, args.env or args.env_after_seeds, **kwargs)
    else:
        directory = create_run(args.out, args.env or args.env_after_seeds, device=args.device, **kwargs)
    with run_directory.lock_directory(directory):
        stop_signal = (_train_seeds if run_directory.list_seed_directories(directory) else _train_seed)(directory, args)
    if stop_signal is None:
        return 0
    with suppress(OSError):  # after SIGHUP, there is no terminal
        print(f"Saved. To resume: {run_directory.format_resume_command(directory)}", file=sys.stderr)
    return 128 + stop_signal


def _train_seed(directory: Path, args: argparse.Namespace) -> int | None:
    if stop_signal := train_run(directory, args.device, args.tensorboard, args.start_time):
        return stop_signal
    for name, result in evaluate_run(directory, args.episodes).items():
        print(f"{name}: {format_result(result)}", flush=True)
    from sb3_dueling_per.visualization.report import write_video_and_report  # importing matplotlib would delay training

    write_video_and_report(directory)
    print(f"The model, video and report are in {directory}")
    return None


def _train_seeds(directory: Path, args: argparse.Namespace) -> int | None:
    runs, pool = run_directory.list_seed_directories(directory), ProcessPool(args.jobs)
    command = ["-m", "sb3_dueling_per.cli", "train", "--resume", f"--device={args.device}"]
    command += [f"--episodes={args.episodes}", *["--tensorboard"] * args.tensorboard]
    (report_path := directory / run_directory.REPORT_FILE).unlink(missing_ok=True)
    exit_statuses = pool.run_commands({run.name: [*command, f"--out={run}"] for run in runs})
    if pool.stop_signal is not None:
        return pool.stop_signal
    from sb3_dueling_per.visualization.report import write_report

    write_report(runs, report_path)
    if failed_names := [name for name, status in exit_statuses.items() if status]:
        raise RuntimeError(
            f"{', '.join(failed_names)} failed; to retry: {run_directory.format_resume_command(directory)}"
        )
    for name, result_name in run_directory.RESULT_FILES.items():
        if results := [result for run in runs if (result := read_result(run / result_name))]:
            print(f"{name}: {format_result(aggregate_results(results))}")
    print(f"The report is {report_path}")
    return None
