"""Loads the pretrained 2-D UNet, motion modules and IP-Adapter, and exports checkpoints for Animate3D."""

from __future__ import annotations

from runner.hub.files import open_weights
from runner.hub.folders import read_folder, require_config
from runner.hub.lora import matches
from runner.hub.serialization import write_pickled
from runner.hub.weights import state_dict_in
from runner.plugin import (
    ChainedWeights,
    Location,
    Manifest,
    PinnedRevisions,
    RenamedWeights,
    UserError,
    WeightSource,
    read_tensors,
)
from runner.recipes.multiview.config import MOST_FRAMES, MultiViewModel
from runner.recipes.multiview.model import unet_2d_config
from runner.recipes.multiview.processors import sinusoidal_1d

CHECKPOINT = "animate3d_motion_modules.ckpt"
_TRAINED_BY_ANIMATE3D = ("*i2v.*", "*motion_modules.*")
_QUERY = ".attn1.to_q.weight"


def read_pretrained_parts(model: MultiViewModel, revisions: PinnedRevisions) -> WeightSource | None:
    """Return the weights of whichever of the UNet, the motion modules and the IP-Adapter are pretrained, or None."""
    parts: list[WeightSource] = []
    if model.pretrained:
        folder = revisions.folder(model.pretrained, model.revision, model.subfolder)
        # Stable Diffusion's config stores the number of heads under the misleading key `attention_head_dim`.
        heads = {} if folder.json().get("num_attention_heads") else {"attention_head_dim": model.heads}
        require_config(folder, unet_2d_config(model) | heads, "[model]")
        parts.append(base := read_folder(folder, {}))
        queries = [key for key in base.meta_tensors if key.endswith(_QUERY) and model.first_frame_attention]
        parts.append(
            RenamedWeights(base, {key.replace(_QUERY, ".attn1.processor.to_q_i2v.weight"): key for key in queries})
        )
    if model.motion.pretrained:
        folder = revisions.folder(model.motion.pretrained, model.motion.revision, "")
        sizes = {"motion_num_attention_heads": model.motion.heads, "motion_norm_num_groups": model.norm_groups}
        require_config(folder, sizes, "[model.motion]")
        parts.append(state_dict_in(read_folder(folder, {}), "", ["*.pos_embed.pe"]))
    if model.ip_adapter.pretrained:
        path, _ = revisions.file(model.ip_adapter.pretrained, model.ip_adapter.revision, model.ip_adapter.file)
        parts.append(_rename_ip_adapter(open_weights(Location.of(path)), model))
    return ChainedWeights(*parts) if parts else None


def _rename_ip_adapter(file: WeightSource, model: MultiViewModel) -> WeightSource:
    """Rename an IP-Adapter's tensors. Its layers are numbered 1, 3, 5, ... over the down, up and middle blocks."""
    levels, projection = len(model.widths), "encoder_hid_proj.image_projection_layers.0"
    layers = [f"down_blocks.{level}.attentions.{n}" for level in range(levels - 1) for n in range(model.layers)]
    layers += [f"up_blocks.{level}.attentions.{n}" for level in range(1, levels) for n in range(model.layers + 1)]
    ours = {
        f"ip_adapter.{2 * number + 1}.to_{role}_ip": f"{layer}.transformer_blocks.0.attn2.processor.to_{role}_ip.0"
        for number, layer in enumerate([*layers, "mid_block.attentions.0"])
        for role in "kv"
    }
    ours |= {"image_proj.proj": f"{projection}.image_embeds", "image_proj.norm": f"{projection}.norm"}
    names = {key: key.replace("/", ".").rpartition(".") for key in file.meta_tensors}
    return RenamedWeights(file, {f"{ours.get(layer, layer)}.{leaf}": key for key, (layer, _, leaf) in names.items()})


def write_checkpoint(weights: WeightSource, model: MultiViewModel, manifest: Manifest, out: Location) -> None:
    """Write a checkpoint for Animate3D, including the sinusoidal position tables that it stores.

    Animate3D loads either all tensors, or only those that it trains itself, on top of the pretrained parts. The smaller
    form is written if no other tensor can have changed.
    """
    if model.prediction != "epsilon":
        raise UserError('Animate3D can sample only from models that predict "epsilon". Use --format safetensors.')
    animate3d_trained = {key: meta for key, meta in weights.meta_tensors.items() if matches(key, _TRAINED_BY_ANIMATE3D)}
    trained = [key for key in weights.meta_tensors if matches(key, manifest.train.only or ["*"])]
    base_is_pretrained = model.pretrained and model.ip_adapter.pretrained and not (manifest.lora or manifest.init)
    tensors = read_tensors(
        weights,
        animate3d_trained if base_is_pretrained and animate3d_trained.keys() >= set(trained) else weights.meta_tensors,
    )
    motion = model.motion
    for key in [key for key in tensors if matches(key, ["*motion_modules.*.attn?.to_q.weight"])]:
        attention, width = key.removesuffix(".to_q.weight"), len(tensors[key])
        block = attention.rpartition(".")[0]
        table = f"{attention}.processor.time_pos_embed" if motion.has_codes else f"{block}.pos_embed"
        tensors[f"{table}.pe"] = sinusoidal_1d(MOST_FRAMES, width)[None].to(tensors[key].dtype)
        if motion.view_code == "sinusoid":
            tensors[f"{attention}.processor.camera_embed.pe"] = sinusoidal_1d(model.views, width)[None].to(
                tensors[key].dtype
            )
    write_pickled({"state_dict": tensors}, out / CHECKPOINT)
