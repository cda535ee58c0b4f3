"""The configs of published models, without their weights, so that measuring them needs no hub access.

Each table holds only the values that differ from the defaults of the library's class.
"""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any, NamedTuple


class Part(NamedTuple):
    """A component of a pipeline that diffusers defines: a denoiser, a VAE or a scheduler."""

    class_name: str
    settings: dict[str, Any]


def _part(class_name: str, **settings: Any) -> Part:
    return Part(class_name, settings)


def _image_vae(**settings: Any) -> Part:
    return _part(
        "AutoencoderKL",
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        sample_size=1024,
        **settings,
    )


def _flow(**settings: Any) -> Part:
    return _part("FlowMatchEulerDiscreteScheduler", **settings)


_SIXTEEN_CHANNELS = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_VAE = _image_vae(**_SIXTEEN_CHANNELS, scaling_factor=0.3611, shift_factor=0.1159)
_QWEN_IMAGE = {
    "transformer": _part("QwenImageTransformer2DModel"),
    "vae": _part("AutoencoderKLQwenImage"),
    "scheduler": _flow(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
    "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
    "tokenizer": ["transformers", "Qwen2Tokenizer"],
}
_WAN = {
    "transformer": _part("WanTransformer3DModel"),
    "vae": _part("AutoencoderKLWan"),
    "scheduler": _part(
        "UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    ),
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
}

PIPELINES: dict[str, dict[str, Any]] = {
    "black-forest-labs/FLUX.1-dev": {
        "_class_name": "FluxPipeline",
        "transformer": _part("FluxTransformer2DModel", guidance_embeds=True),
        "vae": _FLUX_VAE,
        "scheduler": _flow(shift=3.0, use_dynamic_shifting=True),
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "text_encoder_2": ["transformers", "T5EncoderModel"],
        "tokenizer_2": ["transformers", "T5TokenizerFast"],
    },
    "black-forest-labs/FLUX.2-klein-base-4B": {
        "_class_name": "Flux2KleinPipeline",
        "transformer": _part(
            "Flux2Transformer2DModel",
            num_layers=5,
            num_single_layers=20,
            num_attention_heads=24,
            joint_attention_dim=7680,
            guidance_embeds=False,
        ),
        "vae": _part("AutoencoderKLFlux2"),
        "scheduler": _flow(shift=3.0, use_dynamic_shifting=True),
        "text_encoder": ["transformers", "Qwen3ForCausalLM"],
        "tokenizer": ["transformers", "Qwen2TokenizerFast"],
    },
    "Qwen/Qwen-Image": {"_class_name": "QwenImagePipeline", **_QWEN_IMAGE},
    "Qwen/Qwen-Image-Edit-2509": {
        "_class_name": "QwenImageEditPlusPipeline",
        **_QWEN_IMAGE,
        "processor": ["transformers", "Qwen2VLProcessor"],
    },
    "krea/Krea-2-Raw": {
        "_class_name": "Krea2Pipeline",
        "transformer": _part("Krea2Transformer2DModel"),
        "vae": _part("AutoencoderKLQwenImage"),
        "scheduler": _flow(use_dynamic_shifting=True, max_image_seq_len=6400),
        "text_encoder": ["transformers", "Qwen3VLModel"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "text_encoder_select_layers": list(range(2, 36, 3)),
        "is_distilled": False,
        "patch_size": 2,
    },
    "Tongyi-MAI/Z-Image": {
        "_class_name": "ZImagePipeline",
        "transformer": _part("ZImageTransformer2DModel", axes_lens=[1536, 512, 512]),
        "vae": _FLUX_VAE,
        "scheduler": _flow(shift=6.0),
        "text_encoder": ["transformers", "Qwen3Model"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
    },
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": {"_class_name": "WanPipeline", **_WAN},
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": {
        "_class_name": "WanImageToVideoPipeline",
        **_WAN,
        "transformer": _part("WanTransformer3DModel", in_channels=36, image_dim=1280, added_kv_proj_dim=5120),
        "image_encoder": ["transformers", "CLIPVisionModelWithProjection"],
        "image_processor": ["transformers", "CLIPImageProcessor"],
    },
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": {
        "_class_name": "WanPipeline",
        **_WAN,
        "transformer_2": _WAN["transformer"],
        "boundary_ratio": 0.875,
    },
    "stabilityai/stable-diffusion-3.5-large": {
        "_class_name": "StableDiffusion3Pipeline",
        "transformer": _part(
            "SD3Transformer2DModel",
            num_layers=38,
            num_attention_heads=38,
            caption_projection_dim=2432,
            pos_embed_max_size=192,
            qk_norm="rms_norm",
        ),
        "vae": _image_vae(**_SIXTEEN_CHANNELS, scaling_factor=1.5305, shift_factor=0.0609),
        "scheduler": _flow(shift=3.0),
        "text_encoder": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "text_encoder_3": ["transformers", "T5EncoderModel"],
        "tokenizer_3": ["transformers", "T5TokenizerFast"],
    },
    "stabilityai/stable-diffusion-xl-base-1.0": {
        "_class_name": "StableDiffusionXLPipeline",
        "unet": _part(
            "UNet2DConditionModel",
            sample_size=128,
            block_out_channels=[320, 640, 1280],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            attention_head_dim=[5, 10, 20],
            transformer_layers_per_block=[1, 2, 10],
            use_linear_projection=True,
            cross_attention_dim=2048,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        "vae": _image_vae(scaling_factor=0.13025),
        "scheduler": _part(
            "EulerDiscreteScheduler",
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            timestep_spacing="leading",
            steps_offset=1,
        ),
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "force_zeros_for_empty_prompt": True,
    },
}
"""The model_index.json of each hub repository, with a `Part` wherever the component has a config here."""

LANGUAGE_MODELS: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    }
}
"""The config.json of each hub repository."""


def write_configs(repository: str, folder: Path) -> None:
    """Write the configs of one of `PIPELINES` or `LANGUAGE_MODELS` into `folder`, in the layout of its repository."""
    if repository in LANGUAGE_MODELS:
        (folder / "config.json").write_text(json.dumps(LANGUAGE_MODELS[repository], indent=2))
        return
    import diffusers

    index = dict(PIPELINES[repository])
    for name, part in index.items():
        if isinstance(part, Part):
            kind = getattr(diffusers, part.class_name)
            defaults = {key: argument.default for key, argument in inspect.signature(kind).parameters.items()}
            config = {"_class_name": part.class_name, **defaults, **part.settings}
            (folder / name).mkdir(parents=True)
            (folder / name / kind.config_name).write_text(json.dumps(config, indent=2))
            index[name] = ["diffusers", part.class_name]
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
