"""The weights that do not train. A run stores them once, so that it never needs its parent again.

Pretrained ones stay where they are, and a checkpoint holds their pins.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.checkpoint.names import as_main
from runner.checkpoint.shard_files import CheckpointReader, ShardWriter, commit
from runner.distributed.shards import Shard
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import BATCH_BYTES, ChainedWeights, WeightSource, batches, read_tensors
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint
from runner.runs.run import Run


def write_frozen(run: Run, owner: Attempt, source: WeightSource, meta_tensors: Mapping[str, Tensor]) -> None:
    written = ShardWriter(0)
    for batch in batches(meta_tensors, BATCH_BYTES):
        shards = {key: Shard.whole(_narrowed(tensor)) for key, tensor in read_tensors(source, batch).items()}
        written.add(run.checkpoints.frozen, owner, "weights", shards)
    commit(run.checkpoints.frozen, owner, [written], {})


def _narrowed(tensor: Tensor) -> Tensor:
    """Published weights are often bf16, and lose nothing by going back."""
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.float(), tensor) else tensor


def frozen_weights(run: Run, checkpoint: Checkpoint) -> WeightSource:
    """Those that this checkpoint was trained on."""
    state, model = checkpoint.state(), run.latest().spec.manifest.model
    pretrained = (
        model.pretrained_weights(PinnedRevisions(dict(state["pretrained"]))) if state.get("pretrained") else None
    )
    referred = [as_main(pretrained)] if pretrained else []
    if (identity := state["frozen"]) is None:
        return ChainedWeights(*referred)
    if run.checkpoints.frozen.identity != identity:
        raise CorruptCheckpoint(
            f"{run.checkpoints.frozen.folder} holds other weights than step {checkpoint.step} was trained on"
        )
    stored = CheckpointReader(run.checkpoints.frozen, "weights")
    stored.meta_tensors = {key: meta.float() for key, meta in stored.meta_tensors.items()}
    return ChainedWeights(stored, *referred)
