"""Masked losses. They are sums: the trainer divides each by its count over the whole global batch."""

from torch import Tensor


def squared_error(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the squared error, averaged over the last dimension and summed over the positions where `mask` is true."""
    return ((prediction - target).square().mean(-1) * mask).sum()


def lsgan_loss(scores: Tensor, label: float, valid: Tensor) -> Tensor:
    """Return the least-squares GAN loss of the critic's valid scores. `label` is 1 for real and 0 for fake."""
    return ((scores - label).square() * valid).sum()
