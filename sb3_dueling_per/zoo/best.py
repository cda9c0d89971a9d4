"""Writes a study's best trial as a settings file."""

import argparse
from pathlib import Path

import optuna

from sb3_dueling_per.config import settings
from sb3_dueling_per.zoo import storage


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sb3_dueling_per.zoo best", description=__doc__)
    parser.add_argument("--algo", default="dueling_dqn")
    parser.add_argument("--env", required=True)
    parser.add_argument("-f", "--log-folder", dest="log_directory", default="logs")
    parser.add_argument("--storage", help="the value passed to train")
    parser.add_argument("--study-name", help="the value passed to train")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new .yml file")
    args = parser.parse_args()

    storage_url = args.storage or storage.get_default_storage(args.log_directory, args.algo)
    if storage_url.endswith(".log") and not Path(storage_url).is_file():
        raise FileNotFoundError(f"There is no study at {storage_url}")
    study_storage, name = storage.open_storage(storage_url), args.study_name or args.env.replace("/", "-")
    if name not in (names := optuna.get_all_study_names(study_storage)):
        raise ValueError(f"There is no study {name!r} in {storage_url}; it holds {names}")
    study = optuna.load_study(storage=study_storage, study_name=name)
    trial = study.best_trial
    text = settings.dump_settings(study.user_attrs["env_id"], trial.user_attrs["settings"])
    with args.output.open("x", encoding="utf-8") as file:
        file.write(f"# Trial {trial.number}, which scored {trial.value:g}\n{text}")
    print(f"Wrote trial {trial.number} (score {trial.value:g}) to {args.output}")
