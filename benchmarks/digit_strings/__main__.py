"""Trains on one CPU core, then prints the training time and the scores on the held-out strings.

python -m benchmarks.digit_strings RECORDINGS WORK_DIR [--split validation] [--set KEY=VALUE]…
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from benchmarks import racing
from benchmarks.digit_strings.corpus import TEST_ROWS, write_corpus

MANIFEST = Path(__file__).with_name("run.toml")


def runner(*arguments: str | Path) -> str:
    """Run a `runner` command and return its standard output."""
    command = [*racing.RUNNER, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    """Build the corpus, train on it, and evaluate."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path, help="single digits at 8 kHz, with a metadata.csv")
    parser.add_argument("work", type=Path, help="a new folder, for the strings and the run")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="tune on validation only")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for runner launch")
    options = parser.parse_args()
    if options.work.exists():
        parser.error(f"{options.work} exists. Name a new folder.")

    data = options.work.resolve() / "data"
    write_corpus(options.recordings, data)
    os.environ["RUNNER_RUNS"] = str(options.work / "runs")
    # Pinned to one core, the wall time is an upper bound on the CPU time of all the run's processes.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    settings = [f"data.uri={data / 'train'}", f"data.validation={data / 'validation'}", *options.set]
    start = time.monotonic()
    runner("launch", MANIFEST, "--run-id", "digits", *racing.options(settings))
    minutes = (time.monotonic() - start) / 60

    scored = ["--data", str(data / options.split), f"--set=eval.samples={TEST_ROWS}"]
    scores = json.loads(runner("eval", "digits", *scored, "--out", options.work / "samples", "--json"))
    print(json.dumps({"training_minutes": round(minutes, 1), "split": options.split, **scores}, indent=2))


if __name__ == "__main__":
    main()
