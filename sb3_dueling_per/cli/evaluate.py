"""`dueling-per evaluate`"""

import argparse
import json

from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.evaluation import evaluate_agent, format_result


def main(args: argparse.Namespace) -> None:
    agent = Agent.load(args.path, args.env, args.conf_file, dict(args.set))
    result = evaluate_agent(agent, args.episodes, args.seed, args.skill, args.max_episode_steps)
    print(json.dumps(result) if args.json else format_result(result))
