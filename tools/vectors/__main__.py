"""Make the test vectors that the manifest lacks, and check that the others are unchanged."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.vectors import handmade, invalid, manifest, saved

RECIPES = handmade.RECIPES | saved.RECIPES | invalid.RECIPES


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.vectors", description=__doc__)
    parser.add_argument("--check", action="store_true", help="make nothing, and fail if a vector is missing")
    parser.add_argument("--vectors", type=Path, default=Path(__file__).parents[2] / "spec/vectors", metavar="FOLDER")
    arguments = parser.parse_args(argv)
    for name in manifest.missing(arguments.vectors, RECIPES):
        if not arguments.check:
            manifest.add(arguments.vectors, name, RECIPES[name]())
            print(f"made {name}")
    problems = manifest.problems(arguments.vectors)
    problems += [f"{name} has a recipe, but is not made" for name in manifest.missing(arguments.vectors, RECIPES)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
