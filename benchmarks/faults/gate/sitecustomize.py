"""Pauses one process of a launch under test at a chosen call. Python imports this module into all of them.

The folder $FAULT_GATE holds gate.json. The first process to reach the gate creates the file `reached`, and continues
when the file `open` appears.
"""

import functools
import importlib.machinery
import json
import os
import socket
import sys
import time
from pathlib import Path


def _at_gate(folder, gate, arguments):
    try:
        (folder / "reached").touch(exist_ok=False)
    except FileExistsError:
        return
    if gate["action"] == "allocate":
        sys.modules["torch"].empty(1 << 46)
    elif gate["action"] == "lose a file":
        (folder / "vanished.wav").read_bytes()
    elif gate["action"] == "slow down":
        pauses = iter([5] * 4)
        arguments[1].register_forward_hook(lambda *_: time.sleep(next(pauses, 0)))
    else:
        while not (folder / "open").exists():
            time.sleep(0.02)


def _wrap(module, folder, gate):
    kind, _, name = gate["function"].rpartition(".")
    owner, calls = getattr(module, kind, module), 0
    function = getattr(owner, name)

    @functools.wraps(function)
    def gated(*arguments, **keywords):
        nonlocal calls
        if not gate["naming"] or gate["naming"] in str(arguments[0]):
            calls += 1
            if calls == gate["call"]:
                _at_gate(folder, gate, arguments)
        return function(*arguments, **keywords)

    setattr(owner, name, gated)


class _AfterImport:
    def __init__(self, folder, gate):
        self._folder, self._gate = folder, gate

    def find_spec(self, name, path, target=None):
        if name != self._gate["module"]:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or _wrap(module, self._folder, self._gate)
        return spec


if _folder := os.environ.get("FAULT_GATE"):
    _gate = json.loads(Path(_folder, "gate.json").read_text())
    if os.environ.get("RANK", "None") == str(_gate["rank"]):
        sys.meta_path.insert(0, _AfterImport(Path(_folder), _gate))

if _skew := float(os.environ.get("FAULT_CLOCK", 0)):
    time.time = lambda true=time.time: true() + _skew

# With another host name, the run's liveness is judged by its heartbeat instead of by its process id.
if _skew or os.environ.get("FAULT_ELSEWHERE"):
    socket.gethostname = lambda: "elsewhere"
