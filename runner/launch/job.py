"""The command that every launcher starts on every node: python -m runner.launch.job RUN ATTEMPT.

Its name is fixed, because third-party launchers start it, and so does a resume in the older image that a run pins.
The code is in `runner.agent.main`.
"""

import runpy

if __name__ == "__main__":
    runpy.run_module("runner.agent.main", run_name="__main__")
