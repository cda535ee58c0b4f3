"""diffusers' motion UNet, with cameras, an IP-Adapter and our attention. Its tensors have Animate3D's names."""

from __future__ import annotations

from typing import Any, NamedTuple

from diffusers import UNetMotionModel
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection, TimestepEmbedding
from torch import Tensor, nn

from runner.recipes.multiview.config import MultiViewModel
from runner.recipes.multiview.processors import Blender, MotionAttention, MultiViewAttention


class Conditions(NamedTuple):
    text: Tensor
    """[B, tokens, width], or [B·N, ...] with a text for each view."""
    pictures: Tensor
    """[B, N, width]: the embedding of each view's frame 0."""
    cameras: Tensor
    """[B, N, 16]."""


def stock_config(model: MultiViewModel) -> dict[str, Any]:
    """The sizes that a 2-D UNet's config.json has too."""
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
    def __init__(self, model: MultiViewModel) -> None:
        super().__init__()
        self.time_zero, attending = model.first_frame_time_zero, len(model.widths) - 1
        stock = UNetMotionModel(
            **stock_config(model),
            down_block_types=["CrossAttnDownBlockMotion"] * attending + ["DownBlockMotion"],
            up_block_types=["UpBlockMotion"] + ["CrossAttnUpBlockMotion"] * attending,
            motion_num_attention_heads=model.motion.heads,
        )
        for name, part in stock.named_children():
            self.add_module(name, part)
        self.camera_embedding = TimestepEmbedding(16, 4 * model.widths[0])
        projection = ImageProjection(model.picture.size, model.text.width, model.ip_adapter.tokens)
        self.encoder_hid_proj = MultiIPAdapterImageProjection([projection])
        levels = [*enumerate(stock.down_blocks), (attending, stock.mid_block), *enumerate(stock.up_blocks[::-1])]
        for depth, level in levels:
            _serve(level, model, model.widths[depth], (model.grid[0] >> depth, model.grid[1] >> depth))

    def forward(self: Any, clips: Tensor, timesteps: Tensor, given: Conditions) -> Tensor:
        """[B, N, C, F, h, w] to the same shape, with one timestep for each clip."""
        batch, views, _, frames = clips.shape[:4]
        times = timesteps[:, None].repeat(1, frames)
        if self.time_zero:
            times[:, 0] = 0
        time = self.time_embedding(self.time_proj(times.flatten())).view(batch, 1, frames, -1)
        embedding = (time + self.camera_embedding(given.cameras)[:, :, None]).flatten(0, 2)
        (tokens,) = self.encoder_hid_proj([given.pictures.flatten(0, 1)[:, None]])
        text = given.text.repeat_interleave(len(embedding) // len(given.text), 0)
        context = (text, [tokens.repeat_interleave(frames, 0)])

        def through(level: Any, x: Tensor, **more: Any) -> Any:
            more |= {"encoder_hidden_states": context} if hasattr(level, "attentions") else {}
            return level(x, temb=embedding, num_frames=frames, **more)

        skips = (x := self.conv_in(clips.transpose(2, 3).flatten(0, 2)),)
        for level in self.down_blocks:
            x, outputs = through(level, x)
            skips += outputs
        x = through(self.mid_block, x)
        for level in self.up_blocks:
            x = through(level, x, res_hidden_states_tuple=skips[-len(level.resnets) :])
            skips = skips[: -len(level.resnets)]
        x = self.conv_out(self.conv_act(self.conv_norm_out(x)))
        return x.unflatten(0, (batch, views, frames)).transpose(2, 3)


def _serve(level: Any, model: MultiViewModel, width: int, grid: tuple[int, int]) -> None:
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
    module: Any = network.get_submodule(name)
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if name.endswith(("row_embed", "col_embed")):
        module.weight.uniform_()
    elif isinstance(module, Blender):
        module.mix_factor.zero_()
    elif isinstance(processor := getattr(module, "processor", None), MultiViewAttention | MotionAttention):
        if isinstance(processor, MultiViewAttention) and processor.first_frame:
            processor.to_q_i2v.weight.copy_(module.to_q.weight)
        for role, parameter in processor.named_parameters():
            if role.startswith("to_out") and getattr(processor, "alpha_blender", None) is None:
                parameter.zero_()
