"""The HunyuanVideo transformer: diffusers' layers, with our own forward pass.

Unlike diffusers' forward pass, this one supports sequence parallelism and uses no attention mask if nothing is padded.
"""

from typing import Any

from diffusers import HunyuanVideoTransformer3DModel
from torch import Tensor, nn

from runner.diffusion.attention import JointAttention, Prompts, prepare_attention_mask
from runner.recipes.hunyuan.config import PATCH


class Transformer(nn.Module):
    """Predicts the velocity of video latents. Its parameters have the same names as in diffusers."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.attention = JointAttention().adopt(self, HunyuanVideoTransformer3DModel(**config))

    def forward(
        self: Any, x: Tensor, timestep: Tensor, prompts: Prompts, guidance: Tensor, lengths: list[int] | None = None
    ) -> Tensor:
        """Map noisy latents x [B, C, F, h, w] to their velocity [B, C, F, h, w].

        `timestep` and `guidance` are [B], and are already multiplied by 1000. `lengths` are the prompts' token counts.
        """
        grid = (x.shape[2], x.shape[3] // PATCH, x.shape[4] // PATCH)
        embedding, clean_embedding = self.time_text_embed(timestep, prompts.pooled, guidance)
        text = self.context_embedder(prompts.context, timestep, prompts.mask)
        text, video, rotary, visible = self.attention.split(text, prompts.mask, self.x_embedder(x), self.rope(x), None)
        mask = prepare_attention_mask(visible, prompts, lengths, grid[0] * grid[1] * grid[2])
        group, local_tokens = self.attention.group, video.shape[1]
        first_frame_tokens = min(max(grid[1] * grid[2] - group.rank * local_tokens, 0), local_tokens)
        for block in (*self.transformer_blocks, *self.single_transformer_blocks):
            video, text = block(video, text, embedding, mask, rotary, clean_embedding, first_frame_tokens)
        patches = group.whole(self.proj_out(self.norm_out(video, embedding)))[:, : grid[0] * grid[1] * grid[2]]
        patches = patches.unflatten(1, grid).unflatten(-1, (-1, PATCH, PATCH))
        return patches.permute(0, 4, 1, 2, 5, 3, 6).flatten(5, 6).flatten(3, 4)
