"""Distributes the faults over parallel lanes, and records how each run ended."""

from __future__ import annotations

import contextlib
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.faults.launches import GuaranteeViolated, NotReached
from benchmarks.faults.moments import Fault
from benchmarks.faults.subjects import Subject
from benchmarks.s3_server import minio
from runner.errors import RunnerError


class Result(NamedTuple):
    fault: Fault
    state: str
    """The run's state after the fault, or "BROKEN" if a guarantee was violated."""
    problem: str = ""


def _finish(subject: Subject, rng: random.Random) -> None:
    subject.start().end(0)


LAST_RESUME = Fault("no fault", "the last resume", _finish)


def campaign(faults: Sequence[Fault], seed: int, lanes: int) -> list[Result]:
    """Inject the faults, in `lanes` runs at a time, and return the result of each."""
    with tempfile.TemporaryDirectory(prefix="runner-faults-") as name, contextlib.ExitStack() as servers:
        if any(fault.medium == "s3" for fault in faults):
            servers.enter_context(minio(Path(name)))
        numbered = list(enumerate(faults))
        with ThreadPoolExecutor(lanes) as pool:
            shares = pool.map(lambda lane: _lane(numbered[lane::lanes], seed, Path(name)), range(lanes))
            return [result for share in shares for result in share]


def _lane(faults: Sequence[tuple[int, Fault]], seed: int, folder: Path) -> list[Result]:
    subjects: dict[tuple[str, str], Subject] = {}
    results = []
    with contextlib.ExitStack() as cleanup:
        for number, fault in faults:
            rng = random.Random(f"{seed} {number}")
            if (key := (rng.choice(fault.layouts), fault.medium)) not in subjects:
                subjects[key] = Subject(folder, *key, cleanup)
            results.append(_inject(fault, subjects[key], rng))
        unfinished = [subject for subject in subjects.values() if subject.launches]
        return results + [_inject(LAST_RESUME, subject, random.Random(seed)) for subject in unfinished]


def _inject(fault: Fault, subject: Subject, rng: random.Random) -> Result:
    began, had_saved = time.monotonic(), bool(subject.run.checkpoints.committed())
    try:
        try:
            fault.inject(subject, rng)
        except NotReached:
            subject.check_invariants(had_saved)
            had_saved = False
            fault.inject(subject, rng)
        result = Result(fault, subject.check_invariants(had_saved))
    except (GuaranteeViolated, RunnerError) as error:
        outputs = "\n----\n".join(launch.output[-3000:] for launch in subject.launches[-2:])
        result = Result(fault, "BROKEN", f"\nIt should hold that {error}.\n{outputs}")
        subject.reset()
    print(
        f"{result.state:8} {time.monotonic() - began:4.0f} s  {fault.name}, {subject.layout}{result.problem}",
        flush=True,
    )
    return result
