"""Reads the reference values that were recorded from the original implementations.

A large input tensor is stored as a formula, and a large expected one as a summary.
"""

import json
import math
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "reference"
# Timesteps run to 1000, so the absolute tolerances of their sections are too tight for them.
TIMESTEP_TOLERANCE = 1e-3


class Recorded(dict):
    """The contents of one file in tests/reference."""

    def __init__(self, name):
        super().__init__(json.loads((FOLDER / f"{name}.json").read_text()))

    def case(self, name):
        """Return a case's inputs with their tensors built, its expected values, and its tolerance."""
        case = self[name]
        return SimpleNamespace(**_with_tensors(case["inputs"])), case["expected"], case["atol"]

    def cases(self, section):
        """Parametrize a test over a section's cases. Each gets the section's tolerance unless it has its own."""
        tolerance = {"tolerance": self[section]["tolerance"]}
        return pytest.mark.parametrize("case", [tolerance | case for case in self[section]["cases"]])


def settings(table, values):
    """Format the values as arguments for `--set`."""
    return [f"{table}.{key}={json.dumps(value)}" for key, value in values.items()]


def _with_tensors(table):
    return {
        key: value if not isinstance(value, dict) else tensor(value) if "data" in value else _with_tensors(value)
        for key, value in table.items()
    }


def filled(name, shape, scale):
    """Return the deterministic pseudo-random tensor that the reference files denote by `name`."""
    i = torch.arange(math.prod(shape))
    return (
        (scale * (((31 * i * i + 17 * i + zlib.crc32(name.encode())) % 2003).double() / 2003 - 0.5)).float().view(shape)
    )


def tensor(stored):
    """Build a tensor from its stored form: a formula, or its values."""
    if "fill" in stored:
        return filled(stored["fill"], stored["shape"], stored["scale"])
    return torch.tensor(stored["data"]).view(stored["shape"])


def fill_weights(network, section, *, gains=False, name=str, scale=lambda key: None):
    """Give the network the reference weights. With `gains`, normalization weights are centered on 1."""
    with torch.no_grad():
        for key, parameter in network.named_parameters():
            values = filled(
                section["weight_prefix"] + name(key), parameter.shape, scale(key) or section["weight_scale"]
            )
            parameter.copy_(values + (gains and parameter.ndim == 1 and key.endswith(".weight")))
    return network


@torch.no_grad()
def fill_with_sines(network, a):
    """Give the network the sine-based reference weights of the frequency `a`, and put it in eval mode."""
    for name, parameter in network.named_parameters():
        i = torch.arange(parameter.numel(), dtype=torch.float64)
        s = (a * i * (1 + i % 7) + zlib.crc32(name.encode()) % 1000).sin().view_as(parameter)
        parameter.copy_(
            1.4 * s / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1 * s + name.endswith("weight")
        )
    return network.eval()


def close(got, expected, tolerance):
    """Assert that `got` matches the expected values, or their summary, within an absolute tolerance."""
    got = torch.as_tensor(got, dtype=torch.float64).detach()
    if isinstance(expected, dict):
        assert list(got.shape) == expected["shape"]
        got = got.flatten()
        if "probe" in expected:
            probe = got @ torch.arange(len(got)).double().cos() / len(got) ** 0.5
            sampled = got[:: expected["every"]].tolist() if "every" in expected else []
            got = torch.tensor([got.mean(), probe, *sampled], dtype=torch.float64)
        expected = expected.get("data") or [expected["mean"], expected["probe"], *expected.get("data_every", [])]
    torch.testing.assert_close(got, torch.tensor(expected, dtype=torch.float64), atol=tolerance, rtol=0)


def checkpoint_in_layout(original):
    """Return random tensors with the names and shapes of a tiny "darya" or "hunyuan" checkpoint."""
    layouts = json.loads((FOLDER / "checkpoint_layouts.json").read_text())
    (shapes,) = (layout for name, layout in layouts.items() if name.startswith(original))
    random = torch.Generator().manual_seed(0)
    return {name: 0.1 * torch.randn(shape, generator=random) for name, shape in shapes.items()}
