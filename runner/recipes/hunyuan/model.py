"""diffusers' transformer, with a forward that can split its tokens and that masks nothing where nothing is padded."""

from typing import Any

from diffusers import HunyuanVideoTransformer3DModel
from torch import Tensor, nn

from runner.diffusion.attention import JointAttention, Prompts, for_kernels
from runner.recipes.hunyuan.config import PATCH


class Transformer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.attention = JointAttention().adopt(self, HunyuanVideoTransformer3DModel(**config))

    def forward(
        self: Any, x: Tensor, timestep: Tensor, prompts: Prompts, guidance: Tensor, lengths: list[int] | None = None
    ) -> Tensor:
        """`timestep` and `guidance` are already a thousand times their values."""
        grid = (x.shape[2], x.shape[3] // PATCH, x.shape[4] // PATCH)
        embedding, clean_embedding = self.time_text_embed(timestep, prompts.pooled, guidance)
        text = self.context_embedder(prompts.context, timestep, prompts.mask)
        text, video, rotary, seen = self.attention.split(text, prompts.mask, self.x_embedder(x), self.rope(x), None)
        mask = for_kernels(seen, prompts, lengths, grid[0] * grid[1] * grid[2])
        group, own = self.attention.group, video.shape[1]
        of_first_frame = min(max(grid[1] * grid[2] - group.rank * own, 0), own)
        for block in (*self.transformer_blocks, *self.single_transformer_blocks):
            video, text = block(video, text, embedding, mask, rotary, clean_embedding, of_first_frame)
        patches = group.whole(self.proj_out(self.norm_out(video, embedding)))[:, : grid[0] * grid[1] * grid[2]]
        patches = patches.unflatten(1, grid).unflatten(-1, (-1, PATCH, PATCH))
        return patches.permute(0, 4, 1, 2, 5, 3, 6).flatten(5, 6).flatten(3, 4)
