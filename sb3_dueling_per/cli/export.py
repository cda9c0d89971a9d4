"""`dueling-per export`"""

import argparse

from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.export import export_onnx, export_weights


def main(args: argparse.Namespace) -> None:
    agent = Agent.load(args.path, args.env, args.conf_file, dict(args.set))
    if args.onnx:
        export_onnx(agent, args.onnx)
    else:
        export_weights(agent, args.weights)
    print(f"Wrote {args.onnx or args.weights}")
