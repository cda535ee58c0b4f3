"""Makes a plugin's folder count as an installed package, without pip."""

import os
import subprocess

import tomli
from helpers import RUNNER


def runner_with(plugin, tmp_path):
    """Return a function that runs `runner` in a new process that sees the plugin, and returns its output."""
    project = tomli.loads((plugin / "pyproject.toml").read_text())["project"]
    (info := tmp_path / f"site/{project['name']}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1\n")
    groups = project["entry-points"].items()
    lines = [line for group, entries in groups for line in (f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()))]
    (info / "entry_points.txt").write_text("\n".join(lines))
    paths = os.pathsep.join([str(plugin), str(info.parent), os.environ["PYTHONPATH"]])
    variables = {**os.environ, "PYTHONPATH": paths, "RUNNER_RUNS": str(tmp_path / "runs")}

    def runner(*arguments, code=0):
        command = [*RUNNER, *map(str, arguments)]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return runner
