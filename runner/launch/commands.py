"""The command lines and the environment of the processes that we start."""

import sys


def module_command(module: str, *arguments: str) -> list[str]:
    # -P: a folder in the user's working directory must not stand in for a package.
    return [sys.executable, "-P", "-m", module, *arguments]
