"""Stores and reads the weights that do not train.

A run stores them once, outside its checkpoints, so that it never needs its parent run again. Pretrained weights are
not copied: a checkpoint records their pinned revisions instead.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.checkpoint.names import as_main
from runner.checkpoint.shard_files import CheckpointReader, ShardWriter, commit
from runner.checkpoint.state import TrainingState
from runner.distributed.shards import Shard
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import BATCH_BYTES, ChainedWeights, WeightSource, batches, read_tensors
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint
from runner.runs.run import Run


def write_frozen(run: Run, owner: Attempt, source: WeightSource, meta_tensors: Mapping[str, Tensor]) -> None:
    """Copy these tensors from `source` into the run, a batch at a time. Only rank 0 calls this."""
    writer = ShardWriter(0)
    for batch in batches(meta_tensors, BATCH_BYTES):
        shards = {key: Shard.whole(_bf16_if_lossless(tensor)) for key, tensor in read_tensors(source, batch).items()}
        writer.add(run.checkpoints.frozen, owner, "weights", shards)
    commit(run.checkpoints.frozen, owner, [writer], {})


def _bf16_if_lossless(tensor: Tensor) -> Tensor:
    """Return the tensor in bf16 if that is exact, as it is for the many weights that were published in bf16."""
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.float(), tensor) else tensor


def require_same_frozen(run: Run, checkpoint: Checkpoint) -> None:
    """Raise CorruptCheckpoint unless the run's stored frozen weights are those that this checkpoint was trained on."""
    identity = TrainingState.load(checkpoint.state()).frozen_identity
    if identity is not None and run.checkpoints.frozen.identity != identity:
        raise CorruptCheckpoint(
            f"{run.checkpoints.frozen.folder} holds other weights than step {checkpoint.step} was trained on"
        )


def frozen_weights(run: Run, checkpoint: Checkpoint) -> WeightSource:
    """Return the frozen weights that this checkpoint was trained on: the run's stored ones, then pretrained ones."""
    require_same_frozen(run, checkpoint)
    state, sources = TrainingState.load(checkpoint.state()), list[WeightSource]()
    if state.frozen_identity is not None:
        stored = CheckpointReader(run.checkpoints.frozen, "weights")
        stored.meta_tensors = {key: meta.float() for key, meta in stored.meta_tensors.items()}
        sources.append(stored)
    if state.pretrained_revisions is not None:
        model = run.latest().spec.manifest.model
        if pretrained := model.pretrained_weights(PinnedRevisions(dict(state.pretrained_revisions))):
            sources.append(as_main(pretrained))
    return ChainedWeights(*sources)
