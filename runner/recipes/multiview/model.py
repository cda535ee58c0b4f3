"""The multi-view video UNet: diffusers' motion UNet with a camera embedding, an IP-Adapter and attention across views.

Its parameters have the same names as in Animate3D. Shapes: B clips, N views, C latent channels, F frames of h x w.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from diffusers import UNetMotionModel
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection, TimestepEmbedding
from torch import Tensor, nn

from runner.recipes.multiview.config import MultiViewModel
from runner.recipes.multiview.processors import AlphaBlender, MotionAttention, MultiViewAttention


class Conditions(NamedTuple):
    """What the UNet is conditioned on, besides the timestep."""

    text: Tensor
    """The text encoder's hidden states: [B, tokens, width], or [B·N, tokens, width] with one text per view."""
    image_embeddings: Tensor
    """[B, N, width]: the image embedding of each view's first frame."""
    cameras: Tensor
    """[B, N, 16]: each view's flattened 4 x 4 camera matrix."""


def unet_2d_config(model: MultiViewModel) -> dict[str, Any]:
    """Return the UNet's sizes under the keys that they have in the config.json of a 2-D diffusers UNet."""
    return {
        "in_channels": model.vae.geometry[0],
        "out_channels": model.vae.geometry[0],
        "block_out_channels": model.widths,
        "layers_per_block": model.layers,
        "norm_num_groups": model.norm_groups,
        "cross_attention_dim": model.text.width,
        "num_attention_heads": model.heads,
    }


class UNet(nn.Module):
    """Denoises the latents of all views and frames of a clip together."""

    def __init__(self, model: MultiViewModel) -> None:
        super().__init__()
        self.time_zero, attention_levels = model.first_frame_time_zero, len(model.widths) - 1
        unet = UNetMotionModel(
            **unet_2d_config(model),
            down_block_types=["CrossAttnDownBlockMotion"] * attention_levels + ["DownBlockMotion"],
            up_block_types=["UpBlockMotion"] + ["CrossAttnUpBlockMotion"] * attention_levels,
            motion_num_attention_heads=model.motion.heads,
        )
        for name, part in unet.named_children():
            self.add_module(name, part)
        self.camera_embedding = TimestepEmbedding(16, 4 * model.widths[0])
        projection = ImageProjection(model.picture.size, model.text.width, model.ip_adapter.tokens)
        self.encoder_hid_proj = MultiIPAdapterImageProjection([projection])
        levels = [*enumerate(unet.down_blocks), (attention_levels, unet.mid_block), *enumerate(unet.up_blocks[::-1])]
        for depth, level in levels:
            _set_processors(level, model, model.widths[depth], (model.grid[0] >> depth, model.grid[1] >> depth))

    def forward(self: Any, clips: Tensor, timesteps: Tensor, conditions: Conditions) -> Tensor:
        """Map noisy latents [B, N, C, F, h, w] and timesteps [B] to a prediction of the same shape as the latents."""
        batch, views, _, frames = clips.shape[:4]
        times = timesteps[:, None].repeat(1, frames)
        if self.time_zero:
            times[:, 0] = 0
        time = self.time_embedding(self.time_proj(times.flatten())).view(batch, 1, frames, -1)
        embedding = (time + self.camera_embedding(conditions.cameras)[:, :, None]).flatten(0, 2)
        (tokens,) = self.encoder_hid_proj([conditions.image_embeddings.flatten(0, 1)[:, None]])
        text = conditions.text.repeat_interleave(len(embedding) // len(conditions.text), 0)
        context = (text, [tokens.repeat_interleave(frames, 0)])

        def run_level(level: Any, x: Tensor, **kwargs: Any) -> Any:
            kwargs |= {"encoder_hidden_states": context} if hasattr(level, "attentions") else {}
            return level(x, temb=embedding, num_frames=frames, **kwargs)

        skips = (x := self.conv_in(clips.transpose(2, 3).flatten(0, 2)),)
        for level in self.down_blocks:
            x, outputs = run_level(level, x)
            skips += outputs
        x = run_level(self.mid_block, x)
        for level in self.up_blocks:
            x = run_level(level, x, res_hidden_states_tuple=skips[-len(level.resnets) :])
            skips = skips[: -len(level.resnets)]
        x = self.conv_out(self.conv_act(self.conv_norm_out(x)))
        return x.unflatten(0, (batch, views, frames)).transpose(2, 3)


def _set_processors(level: Any, model: MultiViewModel, width: int, grid: tuple[int, int]) -> None:
    """Install the multi-view, IP-Adapter and motion attention processors in one resolution level of the UNet."""
    for attention in getattr(level, "attentions", ()):
        (block,) = attention.transformer_blocks
        block.attn1.set_processor(
            MultiViewAttention(width, model.views, model.frames, first_frame=model.first_frame_attention)
        )
        block.attn2.set_processor(IPAdapterAttnProcessor2_0(width, model.text.width, model.ip_adapter.tokens))
    for motion in level.motion_modules:
        (block,) = motion.transformer_blocks
        block.pos_embed = None
        for attention in (block.attn1, block.attn2):
            attention.set_processor(MotionAttention(model.motion, width, model.views, model.frames, grid))


def initialize(network: nn.Module, name: str) -> None:
    """Initialize the parameters of the submodule `name`.

    An added attention branch gets a zero output projection, so that it changes nothing at first, unless learned weights
    blend it with the other branches.
    """
    module: Any = network.get_submodule(name)
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if name.endswith(("row_embed", "col_embed")):
        module.weight.uniform_()
    elif isinstance(module, AlphaBlender):
        module.mix_factor.zero_()
    elif isinstance(processor := getattr(module, "processor", None), MultiViewAttention | MotionAttention):
        if isinstance(processor, MultiViewAttention) and processor.first_frame:
            processor.to_q_i2v.weight.copy_(module.to_q.weight)
        for role, parameter in processor.named_parameters():
            if role.startswith("to_out") and getattr(processor, "alpha_blender", None) is None:
                parameter.zero_()
