"""Generates with the real diffusers pipeline, around the network that is being trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from runner.diffusion.clips import as_output, read_input_image
from runner.diffusion.sampler import EncodingSampler, normalize_prompt
from runner.hub.lora import scaled_adapters
from runner.plugin import Assets, Features, GeneratedOutput, Manifest, UserError, cover, model_of
from runner.recipes.diffusers.captions import PLACEHOLDER
from runner.recipes.diffusers.config import DiffusersModel, PipelineSampling
from runner.recipes.diffusers.data import CachedExample, PipelineDataModule
from runner.recipes.diffusers.family_rules import require, sampler_errors
from runner.recipes.diffusers.model import denoisers_of
from runner.recipes.diffusers.references import unusable_reference


class EncodedPrompt(NamedTuple):
    """Everything that one generation is conditioned on."""

    prompt: Features
    negative: Features
    images: list[Image.Image]


class PipelineSampler(EncodingSampler[PipelineDataModule, CachedExample, EncodedPrompt]):
    """Encodes the prompts before training. The VAE is loaded for each sample, so that it takes no memory in between."""

    def __init__(self, spec: PipelineSampling, manifest: Manifest, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._assets, self._device = spec, model_of(manifest, DiffusersModel), assets, device
        super().__init__(lambda: PipelineDataModule(self._model, manifest.data.buckets, assets, device))
        self._family = self._data_module.family
        require(sampler_errors(spec, self._family))

    def check(self, prompt: str) -> None:
        if not self._family.takes_text:
            if prompt:
                print(f'Note: this model reads no text, so the prompt "{prompt[:40]}" only labels its sample.')
            self._conditioning[prompt] = EncodedPrompt({}, {}, [])
            return
        spec, images = self._spec, self._images()
        # A text encoder that reads the references has cached embeddings only for the row's own.
        cached = None if spec.image and self._family.prompt_reads_references else self._cached
        positive = cached.prompt if cached else self._embed(prompt, images)
        negative = cached.empty_prompt if cached and not spec.negative_prompt else {}
        self._conditioning[prompt] = EncodedPrompt(
            positive, negative or self._embed(spec.negative_prompt, images), images
        )

    def _images(self) -> list[Image.Image]:
        spec, family = self._spec, self._family
        files = [spec.image, *spec.more_references] if spec.image else []
        images = [*map(read_input_image, files)] or (self._cached.images if self._cached else [])
        if not images and (family.takes_first_frame or family.reference_counts.start):
            raise UserError(
                "This model needs an image with each prompt, as with --input image=a.png, or sample.images."
            )
        for file, image in zip(files, images, strict=False):
            if not family.takes_first_frame and (problem := unusable_reference(image)):
                raise UserError(f"{file} {problem}.")
        return images

    def _embed(self, prompt: str, images: list[Image.Image]) -> Features:
        if PLACEHOLDER in prompt and not self._model.trigger:
            raise UserError(f'The prompt "{prompt[:40]}" has {PLACEHOLDER}, but model.trigger is not set.')
        text, encoder = (
            normalize_prompt(prompt).replace(PLACEHOLDER, self._model.trigger or ""),
            self._data_module.captions,
        )
        if exceeded := encoder.exceeded_limit(text):
            print(f'Warning: the prompt "{prompt[:40]}…" is cut at {encoder.limits[exceeded - 1]}.')
        return encoder.embed(text, images if self._family.prompt_reads_references else [])

    def generate(self, network: nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        spec, family = self._spec, self._family
        denoisers = denoisers_of(network, family.layout)
        # A generator on the CPU gives the same noise on every device. The global one is seeded for this sample.
        generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())))
        with _autocast_only_inside(denoisers.values(), self._device), scaled_adapters(network, spec.lora_scale):
            pipeline = self._data_module.components.for_sampling(denoisers)
            if family.vae:
                decode = pipeline.vae.decode
                pipeline.vae.decode = lambda latents, **options: decode(latents.to(pipeline.vae.dtype), **options)
            if spec.tiled:
                pipeline.vae.enable_tiling()
            arguments = self._arguments(self._conditioning[prompt])
            output = np.asarray(pipeline(**arguments, generator=generator, output_type="np")[0][0])
            if family.vae:
                del pipeline.vae.decode
        frames = torch.from_numpy(output).reshape(-1, *output.shape[-3:]).expand(-1, -1, -1, 3)
        return as_output(2 * frames.permute(3, 0, 1, 2) - 1, spec.fps or self._model.fps or family.frame_rate)

    def _arguments(self, encoded: EncodedPrompt) -> dict[str, Any]:
        spec, family, cropper = self._spec, self._family, self._data_module.cropper
        prompts = tree_map_only(Tensor, lambda values: values.to(self._device, torch.float32), encoded[:2])
        arguments = family.prompt_arguments(*prompts)
        arguments |= {"num_inference_steps": spec.steps, family.guidance_argument: spec.guidance}
        if not family.fixed_size:
            usual = self._assets.get("size") or cropper.bucket((1, 1))
            width, height = cropper.bucket(encoded.images[0].size) if encoded.images else usual
            arguments |= {"width": spec.width or width, "height": spec.height or height}
        if family.frames > 1:
            arguments["num_frames"] = spec.frames or self._assets.get("frames", cropper.max_frames)
        if family.takes_first_frame:
            # The pipeline would stretch it, whereas training crops.
            arguments["image"] = cover(encoded.images[0], (arguments["width"], arguments["height"]))
        elif encoded.images:
            arguments["image"] = encoded.images if len(encoded.images) > 1 else encoded.images[0]
        return {name: value for name, value in arguments.items() if value is not None}


@contextmanager
def _autocast_only_inside(denoisers: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Keep the current autocast for calls to the denoisers, and run the scheduler and the VAE without it."""
    enabled, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    inside = ExitStack()

    def enter(*_: Any) -> None:
        inside.enter_context(torch.autocast(device.type, dtype, enabled, cache_enabled=False))

    def leave(module: nn.Module, inputs: Any, output: Any) -> Any:
        inside.close()
        return tree_map_only(Tensor, Tensor.float, output)

    with torch.autocast(device.type, enabled=False), ExitStack() as hooks:
        for denoiser in denoisers:
            hooks.enter_context(denoiser.register_forward_pre_hook(enter))
            hooks.enter_context(denoiser.register_forward_hook(leave, always_call=True))
        yield
