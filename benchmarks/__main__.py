"""Measures the runs that have no stored result, and writes their tables and plots into docs/benchmarks.md.

Several processes can run the same section concurrently: each claims different runs.
"""

import argparse
import re
from importlib import import_module

from benchmarks.common import ROOT, ResultStore, create_lock, describe_platform, read_results
from sb3_dueling_per.files import write_text

SECTIONS = (
    *("corridor", "defaults", "masks", "envs", "replay", "learner", "cuda"),
    *("faults", "tuning", "papers", "ablation", "presets"),
)
PAGE_PATH = ROOT / "docs" / "benchmarks.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    parser.add_argument("--fresh", action="store_true", help="also measure the runs that have a result")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="PATTERN", help="only the runs whose names contain a substring or glob"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs to measure, and only rewrite the tables")
    args = parser.parse_args()
    describe_platform()  # caches the commit whose code this process imports
    for section in args.sections or SECTIONS:
        module = import_module(f"benchmarks.{section}")
        module.measure_section(ResultStore(section, args.only, args.fresh, args.dry_run))
        with create_lock(PAGE_PATH.name):
            replace_block(section, module.format_section(read_results(section)))


def replace_block(section: str, text: str) -> None:
    """Replace the page's text between the markers of `section`."""
    start, end = f"<!-- {section} -->", "<!-- end -->"
    page = PAGE_PATH.read_text(encoding="utf-8")
    write_text(PAGE_PATH, re.sub(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page, flags=re.DOTALL))


if __name__ == "__main__":
    main()
