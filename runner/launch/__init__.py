"""Job submission: everything that happens on the machine where the user runs a command.

`submit` validates a launch, resume or fork, and hands it to a launcher: `local`, `compose`, `kubernetes` or `slurm`.
`image` builds the container image, and `observe` queries and stops submitted jobs. Commands that load weights without
training start one worker process through `tasks`. What runs on each node is in `runner.agent`.
"""
