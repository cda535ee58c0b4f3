"""The full-size diffusers manifests, on the table of published configs that their memory is measured with."""

import pytest
import torch
from helpers import ROOT

from benchmarks.published_configs import PIPELINES, write_configs
from runner.manifest.resolve import resolve
from runner.recipes.diffusers.family_rules import objective_errors, sampler_errors

# The parameters of one published denoiser, and the largest latents that the manifest must train on.
IMAGE, IMAGE_AS_CLIP, CLIP = (16, 128, 128), (16, 1, 128, 128), (16, 21, 60, 104)
PUBLISHED = {
    "flux_lora": (11_901_408_320, IMAGE),
    "flux2_klein_lora": (3_875_544_576, (128, 64, 64)),
    "qwen_image_lora": (20_430_401_088, IMAGE_AS_CLIP),
    "qwen_image_edit_lora": (20_430_401_088, IMAGE_AS_CLIP),
    "krea2_lora": (12_820_073_036, IMAGE_AS_CLIP),
    "z_image_lora": (6_154_908_736, IMAGE),
    "wan_t2v_lora": (14_288_491_584, CLIP),
    # Its files have an unused norm in each block, which diffusers does not build.
    "wan_i2v_lora": (16_395_083_584 - 40 * 5120, CLIP),
    "wan22_t2v_lora": (14_288_491_584, CLIP),
    "sd35_lora": (8_056_627_520, IMAGE),
    "sdxl_lora": (2_567_463_684, (4, 128, 128)),
}


def test_every_full_diffusers_manifest_has_its_configs():
    models = {file.stem: resolve(file).manifest.model for file in ROOT.glob("manifests/full/*.toml")}
    repositories = {name: model.pretrained for name, model in models.items() if model.type == "diffusers"}
    assert repositories.keys() == PUBLISHED.keys() and set(repositories.values()) == PIPELINES.keys()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_full_manifest_suits_its_family_and_has_the_published_size(tmp_path, name):
    file, (parameters, latents) = ROOT / f"manifests/full/{name}.toml", PUBLISHED[name]
    write_configs(resolve(file).manifest.model.pretrained, tmp_path)
    manifest = resolve(file, [f"model.pretrained={tmp_path}"]).manifest
    family = manifest.model.family()
    assert not [*objective_errors(manifest.objective, family), *sampler_errors(manifest.sample, family)]
    assert manifest.model.largest_sample(manifest.data).views[0][0]["latents"].numel() == torch.Size(latents).numel()
    with torch.device("meta"):
        denoiser = family.layout.component_class(family.layout.denoisers[-1]).from_config(family.config)
    assert sum(parameter.numel() for parameter in denoiser.parameters()) == parameters
