"""The process that torchrun starts for each rank of a script: python -m runner.agent.script.rank SCRATCH.

It runs the script as its child, for three reasons. The arguments come from a file, so torchrun cannot expand its macros
in them. torchrun never sees a rank fail, so it cannot cut the other ranks' grace period short. And the script does not
outlive the agent.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from runner.processes import PARENT_VARIABLE, StopFlag
from runner.storage import Location

COMMAND, TERMINATE = "command", "terminate"
"""Files in the scratch folder: what to run, and the agent's request to send SIGTERM."""
EXIT_SECONDS = 10
"""How long SIGTERM is withheld from a script that has just removed its handler."""


def _handles_sigterm(pid: int) -> bool:
    """Return whether the process has a handler for SIGTERM. Only Linux tells."""
    with contextlib.suppress(OSError, IndexError):
        caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
        return bool(int(caught, 16) >> (signal.SIGTERM - 1) & 1)
    return False


def main(scratch: Path) -> None:
    signals, parent = StopFlag().listen(), os.environ.pop(PARENT_VARIABLE)
    command = json.loads((scratch / COMMAND).read_bytes())
    report = Location.of(scratch / f"rank-{os.environ['RANK']}")
    # The script has its own process group, which is killed as a whole. SIGTERM goes only to the script itself, because
    # it would kill the data loader's workers too.
    script = subprocess.Popen(
        command["arguments"], cwd=command["folder"], env=os.environ | command["variables"], process_group=0
    )
    try:
        report.write_json({"pid": script.pid})
        terminated, handled_at = False, -math.inf
        while script.poll() is None and str(os.getppid()) == parent:
            if has_handler := _handles_sigterm(script.pid):
                handled_at = time.monotonic()
            # Python removes its handlers as it exits. SIGTERM must not then kill a rank that stopped with its peers.
            is_exiting = not has_handler and time.monotonic() - handled_at < EXIT_SECONDS
            if not (terminated or is_exiting) and (signals.requested or (scratch / TERMINATE).exists()):
                script.terminate()
                terminated = True
            time.sleep(0.05)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(script.pid, signal.SIGKILL)
    if scratch.exists():
        ended = {"code": script.wait(), "time": time.time(), "terminated": terminated or signals.requested}
        report.write_json({"pid": script.pid, **ended})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
