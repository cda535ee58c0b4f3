"""Tiny randomly initialized models, saved by their own libraries in the folder layouts of the published ones."""

import json

import diffusers
import torch
import transformers
from recorded import Recorded, fill_weights
from safetensors.torch import save_file

from benchmarks.word_tokenizer import SPECIAL, VOCABULARY, tokenizer
from runner.recipes.pyramid.encoders.causal_vae import CausalVae

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES = ("heads=2", "head_size=16", "blocks=1", "single_blocks=1", "rotary=[4,6,6]", "text.width=16")


def clip(kind, **sizes):
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(transformers.CLIPTextConfig(**LAYERS, **tokens, num_hidden_layers=1, **sizes))


def hunyuan(folder, conditioning="token_replace"):
    """Save a pipeline. Return it, and the settings that point a manifest at it."""
    torch.manual_seed(0)
    llava = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**LAYERS, num_hidden_layers=2, image_size=48, patch_size=2),
        text_config=transformers.LlamaConfig(**LAYERS, num_hidden_layers=4, vocab_size=len(VOCABULARY)),
        image_token_index=SPECIAL.index("<image>"),
        pad_token_id=0,
    )
    config = Recorded("hunyuan_i2v_lora")["network"]["config"] | {"pooled_projection_dim": 16, "num_refiner_layers": 1}
    config |= {"image_condition_type": conditioning, "in_channels": 4 if conditioning == "token_replace" else 9}
    pipeline = diffusers.HunyuanVideoImageToVideoPipeline(
        text_encoder=transformers.LlavaForConditionalGeneration(llava).eval(),
        tokenizer=tokenizer("<s> $A", 1024),
        transformer=diffusers.HunyuanVideoTransformer3DModel(**config),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=4
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        text_encoder_2=clip(transformers.CLIPTextModel).eval(),
        tokenizer_2=tokenizer("<s> $A </s>", 77),
        image_processor=transformers.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48),
    )
    pipeline.save_pretrained(folder, max_shard_size="200KB")
    parts = (
        "vae.type=hunyuan",
        "vae.channels=4",
        "text.type=llava_clip",
        "text.pooled_width=16",
        "text.max_tokens=256",
    )
    return pipeline, _settings(folder, *SIZES, *parts, f"conditioning={conditioning}")


def pyramid(folder, variant):
    """Save the "flux" or "sd3" variant, and return the settings that point a manifest at it."""
    torch.manual_seed(0)
    recorded = Recorded("pyramid_flow_networks")
    vae = fill_weights(CausalVae(recorded["vae"]["config"]), recorded["vae"], gains=True)
    _save(folder / "causal_video_vae", recorded["vae"]["config"] | {"scaling_factor": 0.13025})
    # The published VAE is a pickle of tensors.
    torch.save(vae.state_dict(), folder / "causal_video_vae/diffusion_pytorch_model.bin")
    t5 = transformers.T5Config(vocab_size=len(VOCABULARY), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    if variant == "flux":
        config = Recorded("pyramid_flow")["network"]["config"] | {"in_channels": 16, "pooled_projection_dim": 16}
        network, clips = diffusers.FluxTransformer2DModel(**config), [clip(transformers.CLIPTextModel)]
        sizes = (*SIZES, "text.type=t5_clip", "text.pooled_width=16")
    else:
        config = recorded["mmdit"]["config"]
        network = diffusers.SD3Transformer2DModel(**config, out_channels=4)
        # Make the table differ from a newly initialized one, so that a test notices if it is not loaded.
        network.pos_embed.pos_embed.mul_(0.5)
        clips = [clip(transformers.CLIPTextModelWithProjection, projection_dim=size) for size in (3, 5)]
        sizes = ("type=pyramid_mmdit", "heads=2", "head_size=16", "blocks=2", "sample_size=16", "table_size=12")
        sizes += ("text.type=t5_two_clips", "text.width=16", "text.pooled_width=8")
    for suffix, encoder in zip(("", "_2", "_3"), [*clips, transformers.T5EncoderModel(t5)], strict=False):
        encoder.save_pretrained(folder / f"text_encoder{suffix}")
        words = tokenizer("<s> $A </s>", 77) if encoder in clips else tokenizer("$A </s>", 512)
        words.save_pretrained(folder / f"tokenizer{suffix}")
    _save(folder / "diffusion_transformer_384p", config | {"use_temporal_causal": True})
    weights = {
        key.replace("norm_added", "norm_add") if variant == "sd3" else key: values
        for key, values in network.state_dict().items()
    }
    save_file(weights, folder / "diffusion_transformer_384p/diffusion_pytorch_model.safetensors")
    return _settings(folder, *sizes, "vae.type=pyramid", "vae.channels=4", "pixel_frames=17")


def multiview(folder):
    """Save a UNet, motion modules and an IP-Adapter. Return diffusers' merge of them, and the manifest's settings."""
    torch.manual_seed(0)
    sizes = Recorded("multiview_video")["tiny_unet"]["inputs"]
    unet, motion = diffusers.UNet2DConditionModel(**sizes["unet"]), diffusers.MotionAdapter(**sizes["motion_adapter"])
    merged = diffusers.UNetMotionModel.from_unet2d(unet, motion)
    unet.camera_embedding = diffusers.models.embeddings.TimestepEmbedding(16, 64)
    unet.save_pretrained(folder / "base/unet")
    motion.save_pretrained(folder / "motion")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=[8] * 4, layers_per_block=1, norm_num_groups=4, **blocks)
    vae.save_pretrained(folder / "base/vae")
    stable_diffusion_text(folder / "base")
    vision = transformers.CLIPVisionConfig(
        **LAYERS, num_hidden_layers=1, image_size=32, patch_size=8, projection_dim=12
    )
    transformers.CLIPVisionModelWithProjection(vision).save_pretrained(folder / "ip/models/image_encoder")
    layers = enumerate([16] * 5 + [32])
    adapter = {
        "image_proj": {"proj.weight": torch.randn(64, 12), "proj.bias": torch.randn(64)}
        | {"norm.weight": torch.randn(16), "norm.bias": torch.randn(16)},
        "ip_adapter": {
            f"{2 * n + 1}.to_{role}_ip.weight": torch.randn(width, 16) / 4 for n, width in layers for role in "kv"
        },
    }
    torch.save(adapter, folder / "ip/models/ip-adapter_sd15.bin")
    merged._load_ip_adapter_weights([adapter])
    merged.camera_embedding = unet.camera_embedding
    keys = ["widths=[16,32]", "layers=2", "prediction=epsilon", "vae.type=image", "vae.channels=4", "picture.width=12"]
    keys += [
        "text.type=clip_padded",
        "text.width=16",
        "text.pooled_width=16",
        "text.max_tokens=77",
        "picture.type=clip",
    ]
    folders = {"": "base", "vae.": "base", "text.": "base", "motion.": "motion", "ip_adapter.": "ip", "picture.": "ip"}
    keys += [f"{part}pretrained={folder / subfolder}" for part, subfolder in folders.items()]
    return merged, [f"model.{key}" for key in keys]


def stable_diffusion_text(folder):
    clip(transformers.CLIPTextModel).save_pretrained(folder / "text_encoder")
    tokenizer("<s> $A </s>", 77).save_pretrained(folder / "tokenizer")


def _save(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))


def _settings(folder, *keys):
    return [f"model.{key}" for key in (*keys, *(f"{part}pretrained={folder}" for part in ("", "vae.", "text.")))]
