"""Counts the FLOPs per token in the first step's forward passes, for the model FLOPs utilization (MFU) metric."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from runner.plugin import TOKENS, Manifest
from runner.train.loader import local_counts
from runner.train.loop import Loop

# Dense 16-bit TFLOP/s from the vendor's data sheets, by a substring of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def known_peak_tflops(device_name: str) -> float | None:
    """Return a GPU's peak from its name, if it is in the table. A GH200 counts as an H200, but an A1000 is no A100."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"{name}(?!\d)", device_name)), None)


def _peak_tflops(manifest: Manifest, loop: Loop) -> float | None:
    device, known = loop.world.device, None
    if device.type == "cuda" and loop.precision.compute != "fp32":
        known = known_peak_tflops(torch.cuda.get_device_name(device))
    return manifest.resources.peak_tflops or known


def _attention_flops(query: Any, key: Any, value: Any, *arguments: Any, **keywords: Any) -> int:
    return sdpa_flop_count(query, key, value)


@torch.no_grad()
def seconds_per_token(manifest: Manifest, loop: Loop) -> float | None:
    """Return the time per token if all devices ran at their peak FLOP/s, or None if that is unknown.

    All ranks call this together.
    """
    # Ranks may have different devices, and must agree on whether to call the networks.
    peaks = loop.world.gather(_peak_tflops(manifest, loop))
    if not all(peaks) or TOKENS not in (counts := local_counts(micro_batches := loop.loader[0])):
        return None
    flops, meta_models = 0.0, loop.networks.meta_models
    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    for batch in micro_batches:
        inputs, carry = batch.inputs_on(loop.world.device), dict[str, torch.Tensor]()
        for phase, names in loop.objective.phases.items():
            counter = FlopCounterMode(display=False, custom_mapping=on_cpu)
            with loop.networks.calling(loop.objective.calls(phase)) as run, loop.precision.autocast(), counter:
                run(partial(loop.objective.loss, phase, loop.networks.modules, inputs, carry))
            trained = sum(meta.numel() for name in names for meta in meta_models[name].changing.values())
            frozen = sum(meta.numel() for name in names for meta in meta_models[name].frozen.values())
            # The backward pass costs one forward for the activations' gradients, and one for the trained weights'.
            flops += bool(batch.weight) * counter.get_total_flops() * (2 + trained / (trained + frozen))
    flops, tokens = loop.world.sum_on_host([flops, counts[TOKENS]])
    return flops / max(1, tokens) / (1e12 * sum(filter(None, peaks)))
