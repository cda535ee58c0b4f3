"""manifests/pretrained/ddpm_lora.toml on the published weights, whose attention layers have diffusers' old names."""

import pytest
import torch
from diffusers import UNet2DModel
from helpers import cli_with_workers, hub_required, pixels_of, train
from safetensors.torch import load_file

from benchmarks.ddpm_lora import MANIFEST, load_adapter
from runner.hub.revisions import fetch

REPOSITORY = "google/ddpm-cifar10-32"


@pytest.fixture
def photographs(real_data):
    with hub_required():
        fetch(REPOSITORY, None, "model_index.json")
    return real_data / "subjects/duck_toy"


@pytest.mark.full
def test_the_published_unet_with_the_exported_adapter_is_the_trained_network(store, photographs, tmp_path):
    short = ("train.steps=2", "schedule.warmup_steps=0", "sample.count=1", "sample.steps=2")
    run = train(store, MANIFEST, f"data.uri={photographs}", *short)
    assert pixels_of(run.samples / "step-00000002/0.png").shape == (3, 32, 32)
    for layout, out in (("diffusers", "adapter"), ("safetensors", "merged.safetensors")):
        assert cli_with_workers("export", run.id, "--format", layout, "--out", tmp_path / out).code == 0
    published, trained = (UNet2DModel.from_pretrained(REPOSITORY) for _ in range(2))
    trained.load_state_dict(load_file(tmp_path / "merged.safetensors"))
    x = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = trained(x, 500).sample
        assert (published(x, 500).sample - expected).abs().max() > 0.01
        load_adapter(published, tmp_path / "adapter/pytorch_lora_weights.safetensors")
        torch.testing.assert_close(published(x, 500).sample, expected, atol=1e-4, rtol=0)
