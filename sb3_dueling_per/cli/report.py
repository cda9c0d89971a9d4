"""`dueling-per report`"""

import argparse

from sb3_dueling_per.visualization.report import write_report


def main(args: argparse.Namespace) -> None:
    write_report(args.directories, args.out)
    print(f"Wrote {args.out}")
