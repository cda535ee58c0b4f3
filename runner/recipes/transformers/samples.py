"""The one form that a sample has for every task, and how it is kept in the feature cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.plugin import Features


class TokenSample(NamedTuple):
    """What the decoder reads and predicts, and what an encoder is given."""

    ids: Tensor
    """[tokens]. A sequence-to-sequence model's begin with its decoder's start token."""
    is_target: Tensor
    """[tokens]: which of them are trained on. The first never is."""
    source: Tensor | None = None
    """The encoder's token ids, or Whisper's log-mel spectrogram of shape [bins, frames]."""

    @classmethod
    def from_features(cls, features: Features) -> TokenSample:
        source = features.get("source")
        return cls(features["ids"].long(), features["is_target"], None if source is None else source.long())


def token_features(ids: Sequence[int], is_target: Sequence[bool], source: Sequence[int] | None = None) -> Features:
    """Return the tensors that `TokenSample.from_features` reads."""
    features = {"ids": torch.tensor(ids, dtype=torch.int32), "is_target": torch.tensor([False, *is_target[1:]])}
    return features if source is None else features | {"source": torch.tensor(source, dtype=torch.int32)}
