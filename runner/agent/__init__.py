"""The agent: the process that a launcher starts on each node of a job.

`main` is its entry point, and `join` picks its role. Node 0 runs the `supervisor`, and every other node a `follower`.
They agree on each start of the workers through the run store (`rendezvous`). Each node then runs its `workers` under
`torchrun`, and watches them for `hangs`.
"""
