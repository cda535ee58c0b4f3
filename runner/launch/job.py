"""The command that every launcher starts on every node: python -m runner.launch.job RUN ATTEMPT.

This name must not change: third-party launchers use it, and a resumed run may be pinned to an older image that has no
other entry point. It only hands over to `runner.agent.main`. Import nothing slow here, because the agent must install
its signal handlers first.
"""

import runpy

if __name__ == "__main__":
    runpy.run_module("runner.agent.main", run_name="__main__")
