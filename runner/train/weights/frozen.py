"""The weights that do not train. A run stores them once, so that it never needs its parent again.

Pretrained ones stay where they are, and a checkpoint holds their pins.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.data.pretrained import Pins
from runner.parallel.pieces import Piece
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Damaged
from runner.runs.run import Run
from runner.train.weights.sources import BATCH_BYTES, Layered, Source, as_main, batches, read_whole
from runner.train.weights.stored import Stored, Written, commit


def write_frozen(run: Run, owner: Attempt, source: Source, outlines: Mapping[str, Tensor]) -> None:
    written = Written(0)
    for batch in batches(outlines, BATCH_BYTES):
        pieces = {key: Piece.whole(_narrowed(tensor)) for key, tensor in read_whole(source, batch).items()}
        written.add(run.checkpoints.frozen, owner, "weights", pieces)
    commit(run.checkpoints.frozen, owner, [written], {})


def _narrowed(tensor: Tensor) -> Tensor:
    """Published weights are often bf16, and lose nothing by going back."""
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.float(), tensor) else tensor


def frozen_weights(run: Run, checkpoint: Checkpoint) -> Source:
    """Those that this checkpoint was trained on."""
    state, model = checkpoint.state(), run.latest().spec.manifest.model
    pretrained = model.pretrained_weights(Pins(dict(state["pretrained"]))) if state.get("pretrained") else None
    referred = [as_main(pretrained)] if pretrained else []
    if (identity := state["frozen"]) is None:
        return Layered(*referred)
    if run.checkpoints.frozen.identity != identity:
        raise Damaged(f"{run.checkpoints.frozen.folder} holds other weights than step {checkpoint.step} was trained on")
    stored = Stored(run.checkpoints.frozen, "weights")
    stored.outlines = {key: outline.float() for key, outline in stored.outlines.items()}
    return Layered(stored, *referred)
