"""Saves, loads, reshards and exports a run's weights and training state.

A checkpoint has three parts made of tensors ("weights", "ema" and "optimizer") and a small JSON state.

- `save` copies each rank's shards to host memory, writes them in the background and commits them.
- `load` picks what a start loads: the newest valid checkpoint, or else the initial weights.
- `shard_files` is the format of the tensors, which any number of ranks can read. `state` is the format of the JSON.
- `frozen` stores the weights that do not train, once per run.
- `init_weights` reads weights for `init.from`, `runner sample` and `runner export`.

The folders, checksums, commit marker and retention are in `runner.runs.checkpoints`, which does not need torch.
"""
