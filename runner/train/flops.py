"""The operations that a token needs, for MFU. They are counted in the first step's forward passes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from runner.plugin import TOKENS, Manifest
from runner.train.loader import counts_of
from runner.train.loop import Loop

# Dense 16-bit TFLOP/s from the makers' data sheets, by words of the device's name. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def _peak(manifest: Manifest, loop: Loop) -> float | None:
    device, known = loop.world.device, None
    if device.type == "cuda" and loop.formats.compute != "fp32":
        known = next((peak for words, peak in _PEAKS.items() if words in torch.cuda.get_device_name(device)), None)
    return manifest.resources.peak_tflops or known


def _attention(query: Any, key: Any, value: Any, *arguments: Any, **keywords: Any) -> int:
    return sdpa_flop_count(query, key, value)


@torch.no_grad()
def seconds_per_token(manifest: Manifest, loop: Loop) -> float | None:
    """If all devices computed at their peak; None if that is not known. All ranks call this together."""
    # Ranks may have different devices, and must agree on whether to call the networks.
    peaks = loop.world.gather(_peak(manifest, loop))
    if not all(peaks) or TOKENS not in (counts := counts_of(work := loop.loader[0])):
        return None
    operations, plans = 0.0, loop.networks.meta_models
    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}
    for item in work:
        inputs, carry = item.inputs_on(loop.world.device), dict[str, torch.Tensor]()
        for phase, names in loop.objective.phases.items():
            counter = FlopCounterMode(display=False, custom_mapping=on_cpu)
            with loop.networks.calling(loop.objective.calls(phase)) as run, loop.formats.autocast(), counter:
                run(partial(loop.objective.loss, phase, loop.networks.modules, inputs, carry))
            trained, frozen = (
                sum(meta.numel() for name in names for meta in getattr(plans[name], part).values())
                for part in ("changing", "frozen")
            )
            # The backward costs one forward for the activations, and one for the weights that train.
            operations += bool(item.weight) * counter.get_total_flops() * (2 + trained / (trained + frozen))
    operations, tokens = loop.world.sum_on_host([operations, counts[TOKENS]])
    return operations / max(1, tokens) / (1e12 * sum(filter(None, peaks)))
