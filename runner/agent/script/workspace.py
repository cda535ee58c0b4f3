"""The script's working directory: a temporary copy of the folder that was sent with the job."""

from __future__ import annotations

import hashlib
import io
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

from runner.agent.script.settling import scan
from runner.errors import RunnerError
from runner.runs.attempt import Attempt


class Workspace:
    """Unpacks the attempt's archive, and keeps what the script writes beside its code from being lost."""

    def __init__(self, attempt: Attempt, node: int, folder: Path, say: Callable[[str], None]) -> None:
        self.folder, self._say, self._warned = folder, say, False
        self._kept = attempt.folder / "working-directory" / str(node)
        source = attempt.run_folder / attempt.record["code"]["file"]
        archive = source.read() if source.exists() else b""
        if hashlib.sha256(archive).hexdigest() != attempt.record["code"]["digest"]:
            raise RunnerError(f"The script's folder in {source} is missing or corrupt. Resume with --upgrade.")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            # The archive holds only plain files. Python before 3.11.4 lacks extraction filters.
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(folder)
        self._sent = scan(folder)

    def warn_of_new_files(self) -> None:
        """Say once that the script writes to its working directory, while the user can still do something about it."""
        if not self._warned and (paths := self._new_files()):
            self._warned = True
            self._say(
                f"Warning: the script wrote {paths[0]} in its working directory, which a restart or resume does not "
                "see. Write to $RUNNER_OUTPUT_DIR, or pass that folder with script.output_option."
            )

    def keep_new_files(self) -> None:
        """Copy the files that the script created or changed here to the run store."""
        self.warn_of_new_files()
        for path in (paths := self._new_files()):
            with (self.folder / path).open("rb") as source, (self._kept / path).writing() as target:
                shutil.copyfileobj(source, target)
        if paths:
            self._say(f"What the script wrote in its working directory is kept in {self._kept}.")

    def _new_files(self) -> list[str]:
        changed = (
            path for path, state in scan(self.folder).items() if state != self._sent.get(path) and not state.link
        )
        return sorted(path for path in changed if "__pycache__" not in Path(path).parts)
