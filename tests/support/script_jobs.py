"""A script for tests of script jobs. It imports no torch, so it starts at once."""

import json
from pathlib import Path

from helpers import ROOT

EXAMPLES = ROOT / "examples/scripts"
AWKWARD = [
    *("a b", "it's", '"quoted"', "$HOME", "$$", "$(VAR)", "%j", "two\nlines", "{{x}}", "${local_rank}", "", "é\\"),
    *("--nproc-per-node=7", "--m", "-h", "--", "1e-3", " padded "),
]
PROBE = """
import json, os, pathlib, signal, sys, time
import helper

out, rank, attempt = pathlib.Path(os.environ["RUNNER_OUTPUT_DIR"]), os.environ["RANK"], os.environ["RUNNER_ATTEMPT"]
plan = os.environ["PLAN"].split()[int(attempt) - 1].split("/")[int(rank)]

def save(*_):
    time.sleep(0.5)
    (out / f"saved-{attempt}-{rank}").touch()
    sys.exit(0)

signal.signal(signal.SIGTERM, signal.SIG_DFL if plan == "die" else save)
seen = {"args": sys.argv[1:], "version": helper.VERSION, "files": sorted(os.listdir()), "pid": os.getpid()}
(out / f".{attempt}-{rank}").write_text(json.dumps(seen))
(out / f".{attempt}-{rank}").rename(out / f"seen-{attempt}-{rank}.json")
# One write, because the ranks' unbuffered output may mix between the parts of a print.
sys.stdout.write(f"started {attempt}-{rank} with {os.environ.get('MY_SECRET')}\\n")
if rank == "0":
    with open(os.environ["RUNNER_METRICS_FILE"], "a") as file:
        print(json.dumps({"step": int(attempt), "score": int(attempt) / 10}), file=file)
if plan == "fail":
    while len(list(out.glob(f"seen-{attempt}-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)
    sys.exit(3)
if plan == "litter":
    pathlib.Path("result.txt").write_text("beside the code")
if plan == "exit":
    # Keep the handler until runner has seen it. Then remove it, as Python does on exit, and outlast rank 0's SIGTERM.
    time.sleep(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    (out / "exiting").touch()
    while not (out / f"saved-{attempt}-0").exists():
        time.sleep(0.02)
    (out / "exited").touch()
if plan == "slow":
    time.sleep(2)
    (out / "late").touch()
if plan in ("wait", "die"):
    time.sleep(600)
"""


def write_probe(folder, plan="finish"):
    """Write the script and its manifest. `plan` says what each rank does, as in "fail/wait finish/finish".

    It has one word for each attempt, and in it one action for each rank.
    """
    folder.mkdir(exist_ok=True)
    (folder / "probe.py").write_text(PROBE)
    (folder / "helper.py").write_text("VERSION = 1\n")
    manifest = f'[script]\npath = "probe.py"\nargs = {json.dumps(AWKWARD)}\n[launch.env]\nPLAN = "{plan}"\n'
    (folder / "probe.toml").write_text(manifest)
    return folder / "probe.toml"


def seen(run, attempt, rank=0):
    """Return what a rank recorded at its start, or None if it has not started yet."""
    file = Path(run.output.uri, f"seen-{attempt}-{rank}.json")
    return json.loads(file.read_text()) if file.exists() else None
