"""Runs a script once on this node, from restoring its output folder to the last upload."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.agent.script.ending import Ending
from runner.agent.script.metrics import MetricsRelay
from runner.agent.script.mirror import OutputMirror
from runner.agent.script.ranks import Ranks
from runner.agent.script.workspace import Workspace
from runner.errors import Exit, RunnerError
from runner.launch.commands import RendezvousEndpoint
from runner.plugin.config.script import ScriptManifest
from runner.processes import StopFlag, repeating
from runner.runs import script_output
from runner.runs.attempt import Attempt, Superseded
from runner.runs.run import Run
from runner.runs.scratch import Outcome
from runner.storage import digest

POLL_SECONDS = 1.1
"""GCS allows only one write per second to the same object."""


def open_output(attempt: Attempt) -> None:
    """Settle which files the attempt's output folder starts with. Node 0 does this before any node runs the script."""
    run = Run(attempt.run_folder)
    if not run.output.is_local:
        attempt.write(script_output.START, {"files": (files := script_output.stored_files(run))})
        unused = script_output.unused_objects(run, files)
        attempt.require_ownership()
        for key in unused:
            (run.folder / key).remove()
        return
    if copied := script_output.snapshot(run):
        (partial := attempt.folder / "output").remove()
        script_output.download(run.folder, copied, Path(partial.uri))
        os.rename(partial.uri, run.output.uri)
    os.makedirs(run.output.uri, exist_ok=True)
    attempt.write(script_output.START, {"files": None})


def run_script(
    attempt: Attempt,
    stop: StopFlag,
    say: Callable[[str], None],
    endpoint: RendezvousEndpoint,
    ending: Ending,
    wait_for_other_nodes: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run this node's ranks until they have all exited and their output is in the run store. Return their outcome.

    Node 0 waits for the others before it ends its torchrun, which hosts the store that their ranks may still use.
    """
    manifest = attempt.spec.manifest
    assert isinstance(manifest, ScriptManifest)
    try:
        temporary = Path(manifest.launch.env.get("TMPDIR") or tempfile.gettempdir()).absolute()
        temporary.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="runner-", dir=temporary, ignore_cleanup_errors=True) as scratch:
            return _Program(attempt, manifest, endpoint, Path(scratch), say).run(stop, ending, wait_for_other_nodes)
    except Superseded as error:
        return Outcome(0, Exit.STOPPED, time.time(), str(error))
    except (RunnerError, OSError) as error:
        ending.here = ending.here or "failure"
        return Outcome(0, Exit.FAILED, time.time(), str(error))


class _Program:
    def __init__(
        self,
        attempt: Attempt,
        manifest: ScriptManifest,
        endpoint: RendezvousEndpoint,
        scratch: Path,
        say: Callable[[str], None],
    ) -> None:
        self._attempt, self._manifest, self._endpoint = attempt, manifest, endpoint
        self._scratch, self._say, self._node = scratch, say, endpoint.node_rank
        self._workspace = Workspace(attempt, self._node, scratch / "code", say)
        # Only node 0 reports metrics.
        self._metrics_file = Path(os.devnull) if self._node else scratch / "metrics.jsonl"
        stored = Run(attempt.run_folder).output
        # The path is the same in every attempt, because checkpoints may record it, as Trainer's do.
        local = scratch.parent / f"runner-output-{digest(stored.uri)[:12]}-{self._node}"
        self._output = Path(stored.uri) if stored.is_local else local

    def run(self, stop: StopFlag, ending: Ending, wait_for_other_nodes: Callable[[], None]) -> Outcome:
        mirror = None if self._attempt.folder.is_local else self._restore(stop)
        if stop.requested:
            ending.here = "stop"
            outcome = Outcome(0, Exit.STOPPED, time.time(), unsaved=True)
        else:
            ranks = Ranks(self._manifest, self._command(), self._scratch, self._endpoint, self._say)
            with contextlib.closing(ranks):
                outcome = self._watch(ranks, mirror, stop, ending)
                wait_for_other_nodes()
        if mirror:
            shutil.rmtree(self._output, ignore_errors=True)
        return outcome

    def _watch(self, ranks: Ranks, mirror: OutputMirror | None, stop: StopFlag, ending: Ending) -> Outcome:
        """Wait for the ranks, and store their metrics and files meanwhile and afterward."""
        metrics = None if self._node else MetricsRelay(self._attempt, self._metrics_file, self._say)
        with contextlib.ExitStack() as polls:
            polls.enter_context(repeating(self._workspace.warn_of_new_files, 30))
            if metrics:
                polls.enter_context(repeating(metrics.poll, POLL_SECONDS))
            if mirror:
                polls.enter_context(repeating(lambda: mirror.poll(ranks.files_being_written()), POLL_SECONDS))
            outcome = ranks.watch(stop, ending, self._may_save)
        try:
            if mirror:
                mirror.finish(clean=ranks.exited_cleanly)
        except OSError as error:
            kept = f"Its files are in {self._output} on node {self._node}, for as long as that exists."
            raise RunnerError(f"The output folder could not be uploaded. {kept} {error}") from error
        if self._attempt.exists():
            self._workspace.keep_new_files()
            if metrics and self._metrics_file.exists():
                metrics.poll(exited=True)
        return outcome

    def _may_save(self) -> bool:
        """Return whether the script may still write to its folder. A local copy is fenced when it is uploaded."""
        return not self._attempt.folder.is_local or self._attempt.owns_run()

    def _restore(self, stop: StopFlag) -> OutputMirror:
        """Download the output folder, and return the mirror that keeps it in the store from now on."""
        if self._output.exists():
            aside = self._output.rename(f"{self._output}-before-{self._scratch.name}")
            self._say(f"An earlier attempt left files on this machine. They are not used, and are now in {aside}.")
        self._output.mkdir(mode=0o700)
        if files := self._attempt.read(script_output.START)["files"]:
            size = sum(file["size"] for file in files.values())
            self._say(f"Restoring the output folder: {len(files)} files, {size / 2**20:,.1f} MiB.")
        script_output.download(self._attempt.run_folder, files, self._output, stop)
        quiet = self._manifest.script.quiet_seconds
        return OutputMirror(self._attempt, self._node, self._output, self._scratch / "staging", quiet, self._say)

    def _command(self) -> dict[str, Any]:
        """Return what each rank runs, for `runner.agent.script.rank`."""
        script, folder = self._manifest.script, str(self._workspace.folder)
        inherited = self._manifest.launch.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        variables = {
            "RUNNER_OUTPUT_DIR": str(self._output),
            "RUNNER_ATTEMPT": str(self._attempt.number),
            "RUNNER_RUN_ID": self._attempt.run_folder.name,
            "RUNNER_METRICS_FILE": str(self._metrics_file),
            # The copy that was sent must win over an editable installation of the same code.
            "PYTHONPATH": os.pathsep.join(filter(None, (folder, inherited))),
        }
        program = [sys.executable, os.path.join(folder, script.relative_path), *script.arguments(str(self._output))]
        return {"arguments": program, "folder": folder, "variables": variables}
