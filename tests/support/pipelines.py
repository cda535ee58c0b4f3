"""diffusers' real pipelines around tiny random networks, saved in the folder layouts of the published ones.

Each VAE downsamples as the published one does. Each latent has 4 channels. Every tokenizer can spell any ASCII prompt,
and has one token for each of `WORDS`.
"""

import functools
import hashlib
import json
import os
import shutil
import string
import tempfile
from importlib.metadata import version
from pathlib import Path

import diffusers
import torch
import transformers
from filelock import FileLock
from tokenizers import pre_tokenizers, trainers

from runner.diffusion.encoders.qwen_processor import StillImageProcessor

WORDS = "a the of photo red green blue square cross circle dog cat moves left right up down make it"
WIDTH = 16
LAYERS = {"hidden_size": WIDTH, "intermediate_size": 16, "num_attention_heads": 2}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
IMAGE_VAE = {**BLOCKS, "block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
VIDEO_VAE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
VIDEO_VAE |= {"latents_mean": [0.3, -0.2, 0.5, 0.1], "latents_std": [2.0, 1.4, 0.7, 3.0]}

QWEN_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# The pipelines drop a fixed number of leading tokens. With one token for each word of their system prompts, that number
# is as right here as it is for the published tokenizer.
QWEN_TEMPLATE_WORDS = (
    "system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of "
    "the objects and background:\nuser\nassistant\nPicture\nDescribe the key features of the input image (color, "
    "objects, background), then explain how the user's text instruction should alter or modify the image. Generate a "
    "new image that meets the user's requirements while maintaining consistency with the original input where "
    "appropriate.\nthink\n\n"
)
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def tiny_pipeline(name):
    """Return the folder of a pipeline in `_BUILDERS`. All test processes share it, so copy it before changing it."""
    folder = _cache() / name
    if not folder.is_dir():
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                with torch.random.fork_rng(devices=[]), torch.no_grad():
                    torch.manual_seed(0)
                    _save(_BUILDERS[name](), partial)
                partial.rename(folder)
    return folder


def load_pipeline(name, **options):
    """Load one of the pipelines in `_BUILDERS` with diffusers alone."""
    folder = tiny_pipeline(name)
    if (folder / "processor").is_dir():
        options = {"processor": StillImageProcessor.from_pretrained(folder / "processor"), **options}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@functools.cache
def _cache():
    versions = [version(library) for library in ("torch", "diffusers", "transformers", "tokenizers")]
    key = hashlib.sha256(Path(__file__).read_bytes() + repr(versions).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"runner-tiny-pipelines-{os.getuid()}" / key
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _save(pipeline, folder):
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            _randomize(component)
    pipeline.save_pretrained(folder)
    if isinstance(pipeline, diffusers.DDPMPipeline):
        for subfolder in (folder / "unet", folder / "scheduler"):
            for file in subfolder.iterdir():
                file.rename(folder / file.name)
            subfolder.rmdir()
    if "processor" in pipeline.components:
        # The published folder has a file for the image processor, and names transformers' own processor class.
        (folder / "processor/processor_config.json").unlink()
        pipeline.processor.image_processor.save_pretrained(folder / "processor")
        for file in ("preprocessor_config.json", "tokenizer_config.json"):
            _update(folder / "processor" / file, processor_class="Qwen2VLProcessor")
        _update(folder / "model_index.json", processor=["transformers", "Qwen2VLProcessor"])


def _update(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys, indent=2))


def _randomize(network):
    """Draw every parameter anew, since the libraries leave some empty, at zero, or too small to affect the output."""
    tables = {id(layer.weight) for layer in network.modules() if isinstance(layer, torch.nn.Embedding)}
    for name, parameter in network.named_parameters():
        if id(parameter) in tables:
            parameter.normal_()
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.squeeze().ndim < 2:
            # A norm's gain is 1 at first, or 0 where the layer adds 1 to it.
            parameter.normal_(float((parameter == 1).all()), 0.1)
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5)


def _trained_merges(blank, text, **options):
    """Return a byte-pair vocabulary and merges in which each word of `text` is one token."""
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False, **options)
    blank.backend_tokenizer.train_from_iterator(text, trainer)
    merges = [tuple(pair) for pair in json.loads(blank.backend_tokenizer.to_str())["model"]["merges"]]
    return sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges], merges


def _numbered(tokens):
    return {token: n for n, token in enumerate(dict.fromkeys(tokens))}


def _qwen_tokenizer():
    text = [QWEN_TEMPLATE_WORDS, f" {WORDS}", *WORDS.split()]
    tokens, merges = _trained_merges(transformers.Qwen2Tokenizer(), text)
    vocabulary = _numbered([*tokens, "<|endoftext|>", *QWEN_SPECIAL])
    return transformers.Qwen2Tokenizer(
        vocabulary, merges, eos_token="<|im_end|>", extra_special_tokens=QWEN_SPECIAL, chat_template=CHAT_TEMPLATE
    )


def _clip(projection=None, pad_token="<|endoftext|>"):
    """Return a CLIP text encoder and its tokenizer."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    # Each word is merged from its end, which carries the end-of-word mark.
    merges = [(word[n - 1], f"{word[n:]}</w>") for word in WORDS.split() for n in range(len(word) - 1, 0, -1)]
    merges = list(dict.fromkeys(merges))
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocabulary = _numbered([*tokens, "<|startoftext|>", "<|endoftext|>"])
    tokenizer = transformers.CLIPTokenizer(vocabulary, merges, pad_token=pad_token, model_max_length=77)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = transformers.CLIPTextConfig(
        **LAYERS, **ids, vocab_size=len(tokenizer), num_hidden_layers=2, projection_dim=projection or WIDTH
    )
    kind = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return kind(config), tokenizer


def _t5(kind=transformers.T5EncoderModel, width=WIDTH):
    """Return a T5 or UMT5 encoder and its tokenizer."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS.split()), *string.printable.strip()]
    tokenizer = transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return kind(kind.config_class(**sizes, vocab_size=len(tokenizer), feed_forward_proj="gated-gelu")), tokenizer


def _text(*pairs):
    """Return the pipeline arguments for pairs of a text encoder and its tokenizer."""
    components = {}
    for suffix, (encoder, tokenizer) in zip(("", "_2", "_3"), pairs, strict=False):
        components |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}
    return components


def _qwen_sizes(tokenizer, layers):
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return {**LAYERS, **ids, "num_key_value_heads": 1, "num_hidden_layers": layers}


def _vision_ids(tokenizer):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_SPECIAL[2:]), strict=True))


def _qwen3(kind, layers):
    tokenizer = _qwen_tokenizer()
    config = transformers.Qwen3Config(**_qwen_sizes(tokenizer, layers), head_dim=8, tie_word_embeddings=True)
    return kind(config), tokenizer


def _flow(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def _shifted_vae(**statistics):
    return diffusers.AutoencoderKL(**IMAGE_VAE, **statistics, use_quant_conv=False, use_post_quant_conv=False)


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        **HEADS,
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        vae=_shifted_vae(scaling_factor=0.3611, shift_factor=0.1159),
        scheduler=_flow(shift=3.0, use_dynamic_shifting=True),
        **_text(_clip(), _t5()),
    )


def _flux2_klein():
    transformer = diffusers.Flux2Transformer2DModel(
        **HEADS,
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    vae = diffusers.AutoencoderKLFlux2(**IMAGE_VAE)
    vae.bn.running_mean.normal_(0, 0.5)
    vae.bn.running_var.uniform_(0.5, 3)
    # The pipeline reads the hidden states of layers 9, 18 and 27.
    text = _text(_qwen3(transformers.Qwen3ForCausalLM, 28))
    scheduler = _flow(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **text)


def _qwen_image(kind=diffusers.QwenImagePipeline):
    tokenizer = _qwen_tokenizer()
    rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_qwen_sizes(tokenizer, 2) | {"rope_parameters": rotary},
        vision_config=vision | {"out_hidden_size": WIDTH},
        **_vision_ids(tokenizer),
    )
    components = _text((transformers.Qwen2_5_VLForConditionalGeneration(config), tokenizer))
    if kind is not diffusers.QwenImagePipeline:
        # The pipelines enlarge a reference to 384 or 1024 pixels. This limit brings it back to a few tokens.
        images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
        components["processor"] = StillImageProcessor(images, _qwen_tokenizer())
    transformer = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6)
    )
    scheduler = _flow(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02)
    vae = diffusers.AutoencoderKLQwenImage(**VIDEO_VAE)
    return kind(transformer=transformer, vae=vae, scheduler=scheduler, **components)


def _krea2():
    tokenizer = _qwen_tokenizer()
    rotary = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": WIDTH, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=_qwen_sizes(tokenizer, 4) | {"head_dim": 8, "rope_parameters": rotary},
        vision_config=vision,
        **_vision_ids(tokenizer),
    )
    transformer = diffusers.Krea2Transformer2DModel(
        **HEADS,
        in_channels=16,
        num_layers=2,
        num_key_value_heads=1,
        intermediate_size=32,
        text_hidden_dim=WIDTH,
        num_text_layers=3,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.Krea2Pipeline(
        transformer=transformer,
        vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE),
        scheduler=_flow(use_dynamic_shifting=True, max_image_seq_len=6400),
        text_encoder_select_layers=(1, 2, 3),
        **_text((transformers.Qwen3VLModel(config), tokenizer)),
    )


def _z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 4, 4],
    )
    vae = _shifted_vae(scaling_factor=0.3611, shift_factor=0.1159)
    text = _text(_qwen3(transformers.Qwen3Model, 3))
    return diffusers.ZImagePipeline(transformer=transformer, vae=vae, scheduler=_flow(shift=3.0), **text)


def _wan_transformer(in_channels=4, **sizes):
    return diffusers.WanTransformer3DModel(
        **HEADS, **sizes, in_channels=in_channels, out_channels=4, text_dim=WIDTH, ffn_dim=32, num_layers=2
    )


def _wan(kind=diffusers.WanPipeline, vae=None, shift=3.0, **components):
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )
    vae = diffusers.AutoencoderKLWan(**VIDEO_VAE, **(vae or {}))
    return kind(vae=vae, scheduler=scheduler, **components, **_text(_t5(transformers.UMT5EncoderModel)))


def _wan_i2v():
    vision = transformers.CLIPVisionConfig(**LAYERS, num_hidden_layers=2, image_size=32, patch_size=8, projection_dim=8)
    return _wan(
        diffusers.WanImageToVideoPipeline,
        # The noisy latent, a mask of 4 channels, and the latent of the first frame.
        transformer=_wan_transformer(12, image_dim=WIDTH, added_kv_proj_dim=32),
        image_encoder=transformers.CLIPVisionModelWithProjection(vision),
        image_processor=transformers.CLIPImageProcessorPil(size={"height": 32, "width": 32}, do_center_crop=False),
    )


def _wan22(kind, in_channels, boundary_ratio):
    experts = {name: _wan_transformer(in_channels) for name in ("transformer", "transformer_2")}
    return _wan(kind, **experts, boundary_ratio=boundary_ratio)


def _wan22_ti2v():
    vae = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "is_residual": True, "scale_factor_spatial": 16}
    return _wan(vae=vae, shift=5.0, transformer=_wan_transformer(), expand_timesteps=True)


def _sd3():
    transformer = diffusers.SD3Transformer2DModel(
        **HEADS,
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=40,
        caption_projection_dim=32,
        pooled_projection_dim=6 + 10,
        pos_embed_max_size=24,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=_shifted_vae(scaling_factor=1.5305, shift_factor=0.0609),
        scheduler=_flow(shift=3.0),
        **_text(_clip(6), _clip(10, pad_token="!"), _t5(width=40)),
    )


def _sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 2),
        transformer_layers_per_block=(1, 2),
        use_linear_projection=True,
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 10,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    vae = diffusers.AutoencoderKL(**IMAGE_VAE, scaling_factor=0.13025)
    text = _text(_clip(), _clip(10, pad_token="!"))
    return diffusers.StableDiffusionXLPipeline(unet=unet, vae=vae, scheduler=scheduler, add_watermarker=False, **text)


def _ddpm():
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler(variance_type="fixed_large"))


_BUILDERS = {
    "flux": _flux,
    "flux2_klein": _flux2_klein,
    "qwen_image": _qwen_image,
    "qwen_image_edit": lambda: _qwen_image(diffusers.QwenImageEditPipeline),
    "qwen_image_edit_plus": lambda: _qwen_image(diffusers.QwenImageEditPlusPipeline),
    "krea2": _krea2,
    "z_image": _z_image,
    "wan": lambda: _wan(transformer=_wan_transformer()),
    "wan_i2v": _wan_i2v,
    "wan22": lambda: _wan22(diffusers.WanPipeline, 4, 0.875),
    "wan22_i2v": lambda: _wan22(diffusers.WanImageToVideoPipeline, 12, 0.9),
    "wan22_ti2v": _wan22_ti2v,
    "sd3": _sd3,
    "sdxl": _sdxl,
    "ddpm": _ddpm,
}
