"""Reads the values that the original video recipes gave. Large tensors are given by a formula or by a summary."""

import json
import math
import zlib
from pathlib import Path

import pytest
import torch


class Recorded(dict):
    def __init__(self, name):
        super().__init__(json.loads((Path(__file__).parent / f"reference/{name}.json").read_text()))

    def cases(self, section):
        return pytest.mark.parametrize("case", self[section]["cases"])


def filled(name, shape, scale):
    i = torch.arange(math.prod(shape))
    return (
        (scale * (((31 * i * i + 17 * i + zlib.crc32(name.encode())) % 2003).double() / 2003 - 0.5)).float().view(shape)
    )


def tensor(given):
    if "fill" in given:
        return filled(given["fill"], given["shape"], given["scale"])
    return torch.tensor(given["data"]).view(given["shape"])


def fill_weights(network, section, *, gains=False, name=str, scale=lambda key: None):
    with torch.no_grad():
        for key, parameter in network.named_parameters():
            values = filled(
                section["weight_prefix"] + name(key), parameter.shape, scale(key) or section["weight_scale"]
            )
            parameter.copy_(values + (gains and parameter.ndim == 1 and key.endswith(".weight")))
    return network


def close(got, expected, tolerance):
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
