"""python -m benchmarks.faults [--count N] [--seed N] [--lanes N] [--only TEXT]. It needs minio, and root to mount."""

import argparse
import itertools
import random
import sys
from collections import Counter

from benchmarks.faults.campaign import campaign
from benchmarks.faults.kinds import FAULTS


def main() -> int:
    parser = argparse.ArgumentParser(description="Inject faults into runs, and compare with uninterrupted ones.")
    parser.add_argument("--count", type=int, help="Default: each kind once.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=3, help="How many runs at a time.")
    parser.add_argument("--only", action="append", help="Only the faults whose names contain this text.")
    options = parser.parse_args()
    kinds = [fault for fault in FAULTS if any(text in fault.name for text in options.only or [""])]
    if not kinds:
        parser.error("no fault has such a name")
    rng = random.Random(options.seed)
    rounds = itertools.chain.from_iterable(rng.sample(kinds, len(kinds)) for _ in itertools.count())
    results = campaign(list(itertools.islice(rounds, options.count or len(kinds))), options.seed, options.lanes)
    for (family, state), count in sorted(Counter((r.fault.family, r.state) for r in results).items()):
        print(f"{family:18} {state:9} {count}")
    return int(any(result.problem for result in results))


if __name__ == "__main__":
    sys.exit(main())
