"""Runs a task that needs torch in a worker process. The worker's side is runner/train/tasks.py."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.errors import Exit, RunnerError, UserError
from runner.launch.commands import module_command
from runner.processes import PARENT_VARIABLE


def run_task(task: str, *, descriptors: Sequence[int] = (), **arguments: Any) -> Any:
    """Run the task, and return its result or raise its error. Arguments and result must be JSON-serializable.

    The worker inherits the open file `descriptors`.
    """
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        answer_file = Path(folder, "answer.json")
        process = subprocess.run(
            module_command("runner.train.tasks", str(answer_file)),
            input=json.dumps({"task": task, **arguments}).encode(),
            stdout=sys.__stderr__,
            env={**os.environ, PARENT_VARIABLE: str(os.getpid())},
            start_new_session=True,
            pass_fds=descriptors,
            check=False,
        )
        if not answer_file.exists():
            raise RunnerError(f"The worker for this command ended with code {process.returncode}.")
        answer = json.loads(answer_file.read_text())
    if "error" in answer:
        raise (UserError if answer["exit_code"] == Exit.BAD_INPUT else RunnerError)(answer["error"])
    return answer["result"]
