"""The generator: a transformer over latent frames that also attends to the text, and predicts the flow's velocity.

Shapes: B samples, T latent frames of size D, N text tokens, model width d, H heads, and speaker embeddings of size E.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.plugin import SequenceGroup
from runner.recipes.tts.layers import RMSNorm, frequencies, reset_parameters, rms, sinusoids

if TYPE_CHECKING:
    from runner.recipes.tts.config import TTSModel


class Conditioning(NamedTuple):
    """The text and the speaker that the generator is conditioned on."""

    text: Tensor
    """[B, N, text width], from `Generator.encode_text`."""
    text_visible: Tensor
    """Boolean [B, N]. It is false on padding, and on all tokens of a sample whose text is dropped."""
    speaker: Tensor | None
    """Speaker embeddings [B, E], with zeros for a sample that has no speaker."""


class Prediction(NamedTuple):
    """The generator's output."""

    velocity: Tensor
    """[B, T, D], float32, zero on padding."""
    hidden: list[Tensor]
    """Each block's output, [B, T, d]. With sequence parallelism it holds this rank's frames; see `all_frames`."""


class AdaLNModulation(nn.Module):
    """Adaptive norm for one sublayer. Low-rank residuals refine the shift, scale and gate that all blocks share."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(width, rank, bias=False) for _ in range(3))
        self.up = nn.ModuleList(nn.Linear(rank, width) for _ in range(3))

    def forward(self, h: Tensor, time: Tensor, film: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the sublayer's modulated input [B, T, d], and the gate [B, 1, d] that multiplies its output.

        `time` is the shared shift, scale and gate, [3, B, 1, d]. `film` is the speaker's scale and shift, [2, B, 1, d].
        """
        parts = zip(time.unbind(), F.silu(time).unbind(), self.down, self.up, strict=True)
        shift, scale, gate = (shared + up(down(activated)) for shared, activated, down, up in parts)
        x = torch.addcmul(shift.float(), rms(h), 1 + scale.float())
        if film is not None:
            gamma, beta = film.float().unbind()
            x = torch.addcmul(beta, x, 1 + gamma)
        return x, gate.tanh()


class JointAttention(nn.Module):
    """Gated attention in which frames attend to all frames and to the text, under one softmax."""

    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.heads, self.sequence = heads, SequenceGroup()
        self.query, self.key, self.value, self.gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(5))
        self.text_key, self.text_value = (nn.Linear(text_width, width, bias=False) for _ in range(2))
        self.query_norm, self.key_norm = (RMSNorm(heads, width // heads) for _ in range(2))

    def forward(self, x: Tensor, text: Tensor, visible: Tensor, rope: Tensor) -> Tensor:
        """Attend from x [B, T, d] to itself and to text [B, N, text width]. `visible` [B, T + N] masks the keys."""

        def heads(projected: Tensor) -> Tensor:
            return projected.unflatten(-1, (self.heads, -1))

        v = heads(self.value(x))
        q = apply_rope(self.query_norm(heads(self.query(x))), rope)
        k = apply_rope(self.key_norm(heads(self.key(x))), rope)
        text_k, text_v = self.key_norm(heads(self.text_key(text))).to(v.dtype), heads(self.text_value(text))
        # With sequence parallelism every rank has the whole text, so it selects its heads without an all-to-all.
        q, k, v = (self.sequence.to_heads(part.to(v.dtype)) for part in (q, k, v))
        k, v = (
            torch.cat([part, self.sequence.own(text_part, axis=2)], 1) for part, text_part in ((k, text_k), (v, text_v))
        )
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None, None])
        return self.out(self.sequence.to_tokens(attended.transpose(1, 2)).flatten(2) * self.gate(x).sigmoid())


def rope_table(frames: int, heads: int, head_size: int, device: torch.device) -> Tensor:
    """Return the rotary embedding's cosines and signed sines, [2, T, H, d/H]. Only the first H/2 heads are rotated."""
    angles = torch.arange(frames, device=device)[:, None, None] * frequencies(head_size // 2, device)
    angles = angles * (torch.arange(heads, device=device) < heads // 2)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)]).flatten(-2)


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate each pair of adjacent channels of x [B, T, H, d/H] by the angles of `rope_table`."""
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * rope[0], swapped, rope[1])


class SwiGLU(nn.Module):
    """A gated MLP with a SiLU activation."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(width, hidden_width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(hidden_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """A transformer block: joint attention, then an MLP, each modulated by the timestep and the speaker."""

    def __init__(self, spec: TTSModel) -> None:
        super().__init__()
        self.attention_modulation = AdaLNModulation(spec.width, spec.modulation_rank)
        self.attention = JointAttention(spec.width, spec.heads, spec.text.width)
        self.mlp_modulation = AdaLNModulation(spec.width, spec.modulation_rank)
        self.mlp = SwiGLU(spec.width, spec.mlp_width)

    def forward(
        self, h: Tensor, time: Tensor, film: Tensor | None, text: Tensor, visible: Tensor, rope: Tensor
    ) -> Tensor:
        attention_film, mlp_film = (None, None) if film is None else film.unbind()
        x, gate = self.attention_modulation(h, time, attention_film)
        h = h + gate * self.attention(x, text, visible, rope)
        x, gate = self.mlp_modulation(h, time, mlp_film)
        return h + gate * self.mlp(x)


class Generator(nn.Module):
    """The text encoder and the transformer that predicts the velocity of each latent frame."""

    def __init__(self, spec: TTSModel) -> None:
        super().__init__()
        width, latent_size = spec.width, spec.codec.size
        self.heads, self.time_features, self.sequence = spec.heads, spec.time_features, SequenceGroup()
        self.text_encoder = spec.text.build()
        self.text_norm = RMSNorm(spec.text.width)
        self.time_mlp = nn.Sequential(
            *(nn.Linear(spec.time_features, width, bias=False), nn.SiLU()),
            *(nn.Linear(width, width, bias=False), nn.SiLU()),
            nn.Linear(width, 3 * width, bias=False),
        )
        self.input_proj, self.context_proj = nn.Linear(latent_size, width), nn.Linear(latent_size, width)
        self.span_proj, self.valid_proj = nn.Linear(1, width), nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.blocks))
        self.output_norm = RMSNorm(width)
        self.output_proj = nn.Linear(width, latent_size)
        if spec.speaker:
            size, hidden = spec.speaker.encoder.size, spec.speaker.film_width
            film = nn.Linear(hidden, spec.blocks * 2 * 2 * width)
            self.speaker_film = nn.Sequential(nn.Linear(size, hidden), nn.SiLU(), film)
            self.speaker_head = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, size))

    def split_sequence(self, group: SequenceGroup) -> None:
        """Turn on sequence parallelism: split the frames across the ranks of `group`."""
        for module in self.modules():
            if isinstance(module, Generator | JointAttention):
                module.sequence = group

    def all_frames(self, hidden: Tensor, valid: Tensor) -> Tensor:
        """Gather this rank's frames into the full sequence [B, T, ...], without the padding added for splitting."""
        return self.sequence.whole(hidden)[:, : valid.shape[1]]

    def encode_text(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Encode token ids [B, N]. This is separate from `forward` so that several passes can share the result."""
        return self.text_norm(self.text_encoder(ids, mask))

    def predict_speaker(self, last_hidden: Tensor, valid: Tensor) -> Tensor:
        """Predict the speaker embedding [B, E] from the last block's output, averaged over the valid frames."""
        mean = (self.all_frames(last_hidden, valid) * valid[..., None]).sum(1) / valid.sum(1, keepdim=True)
        return self.speaker_head(mean).float()

    def forward(
        self, x: Tensor, context: Tensor, t: Tensor, span: Tensor, valid: Tensor, conditioning: Conditioning
    ) -> Prediction:
        """Predict the velocity at the noisy latents x [B, T, D] and the times t [B], where t = 0 is pure noise.

        `context` [B, T, D] holds the known latents, with zeros in the span. `span` marks the frames to generate and
        `valid` those that are not padding; both are boolean [B, T].
        """
        batch_size, padded_valid = len(x), self.sequence.pad(valid)
        x, context, span, frame_mask = (self.sequence.own(self.sequence.pad(y)) for y in (x, context, span, valid))
        frame_mask = frame_mask[..., None].float()
        h = self.input_proj(x).float() + self.context_proj(context)
        h = frame_mask * (h + self.span_proj(span[..., None].float()) + self.valid_proj(frame_mask))
        time = self.time_mlp(sinusoids(1000 * t, self.time_features)).view(batch_size, 3, 1, -1).transpose(0, 1)
        films: list[Tensor | None] = [None] * len(self.blocks)
        if conditioning.speaker is not None:
            films = [
                *self.speaker_film(conditioning.speaker).view(batch_size, len(self.blocks), 2, 2, 1, -1).movedim(0, 3)
            ]
        visible = torch.cat([padded_valid, conditioning.text_visible], 1)
        rope = self.sequence.own(rope_table(padded_valid.shape[1], self.heads, h.shape[-1] // self.heads, x.device))
        hidden = []
        for block, film in zip(self.blocks, films, strict=True):
            h = block(h, time, film, conditioning.text, visible, rope)
            hidden.append(h)
        return Prediction(self.all_frames(frame_mask * self.output_proj(self.output_norm(h)).float(), valid), hidden)


def initialize(generator: Any, name: str) -> None:
    """Initialize the parameters of the generator's submodule `name`."""
    module = generator.get_submodule(name)
    if name.startswith("text_encoder.bert"):
        generator.text_encoder.bert._init_weights(module)
    elif name in ("span_proj", "valid_proj"):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
    elif name == "speaker_film.2":
        # With zero initialization, stage 2 starts out computing exactly what stage 1 did.
        nn.init.zeros_(module.weight)
        nn.init.zeros_(module.bias)
    else:
        reset_parameters(generator, name)
