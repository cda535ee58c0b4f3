"""The velocity network: a transformer over latent frames that also attends to the text.

Shapes: B rows, T latent frames of D values, N text tokens, width d, K blocks, H heads, speaker vectors of E values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.plugin import SequenceGroup
from runner.recipes.tts.layers import RMSNorm, frequencies, reset, rms, sinusoids

if TYPE_CHECKING:
    from runner.recipes.tts.config import TTSModel


class Conditioning(NamedTuple):
    text: Tensor
    """[B, N, d_t], from `Generator.encode_text`."""
    text_visible: Tensor
    """[B, N]. Dropping a row's text hides all its tokens."""
    speaker: Tensor | None
    """[B, E]; zeros for no speaker."""


class Prediction(NamedTuple):
    velocity: Tensor
    """[B, T, D], float32, zero on padding."""
    hidden: list[Tensor]
    """The residual stream after each block, on this rank's frames. `Generator.all_frames` joins them."""


class Modulation(nn.Module):
    """Refines the shared shift, scale and gate for one sublayer, each through a low-rank residual."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(width, rank, bias=False) for _ in range(3))
        self.up = nn.ModuleList(nn.Linear(rank, width) for _ in range(3))

    def forward(self, h: Tensor, time: Tensor, film: Tensor | None) -> tuple[Tensor, Tensor]:
        """The sublayer's input and the gate on its output. `time` is [3, B, 1, d] and `film` [2, B, 1, d]."""
        parts = zip(time.unbind(), F.silu(time).unbind(), self.down, self.up, strict=True)
        shift, scale, gate = (shared + up(down(activated)) for shared, activated, down, up in parts)
        w = torch.addcmul(shift.float(), rms(h), 1 + scale.float())
        if film is not None:
            gamma, beta = film.float().unbind()
            w = torch.addcmul(beta, w, 1 + gamma)
        return w, gate.tanh()


class JointAttention(nn.Module):
    """Frames attend to frames and to the text under one softmax."""

    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.heads, self.sequence = heads, SequenceGroup()
        self.query, self.key, self.value, self.gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(5))
        self.text_key, self.text_value = (nn.Linear(text_width, width, bias=False) for _ in range(2))
        self.query_norm, self.key_norm = (RMSNorm(heads, width // heads) for _ in range(2))

    def forward(self, w: Tensor, text: Tensor, visible: Tensor, rotation: Tensor) -> Tensor:
        def heads(x: Tensor) -> Tensor:
            return x.unflatten(-1, (self.heads, -1))

        v = heads(self.value(w))
        q = rotate(self.query_norm(heads(self.query(w))), rotation)
        k = rotate(self.key_norm(heads(self.key(w))), rotation)
        text_k, text_v = self.key_norm(heads(self.text_key(text))).to(v.dtype), heads(self.text_value(text))
        # Where ranks split the frames, each has the whole text and so needs only its own heads of that.
        q, k, v = (self.sequence.to_heads(x.to(v.dtype)) for x in (q, k, v))
        k, v = (torch.cat([x, self.sequence.own(of_text, axis=2)], 1) for x, of_text in ((k, text_k), (v, text_v)))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None, None])
        return self.out(self.sequence.to_tokens(attended.transpose(1, 2)).flatten(2) * self.gate(w).sigmoid())


def rotation_table(frames: int, heads: int, head_size: int, device: torch.device) -> Tensor:
    """[2, T, H, d/H]: cosines and signed sines. The later half of the heads turns by 0."""
    angles = torch.arange(frames, device=device)[:, None, None] * frequencies(head_size // 2, device)
    angles = angles * (torch.arange(heads, device=device) < heads // 2)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)]).flatten(-2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn adjacent pairs of [B, T, H, d/H]."""
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * rotation[0], swapped, rotation[1])


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.w2 = nn.Linear(hidden, width, bias=False)

    def forward(self, w: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(w)) * self.w3(w))


class Block(nn.Module):
    def __init__(self, spec: TTSModel) -> None:
        super().__init__()
        self.attention_modulation = Modulation(spec.width, spec.modulation_rank)
        self.attention = JointAttention(spec.width, spec.heads, spec.text.width)
        self.mlp_modulation = Modulation(spec.width, spec.modulation_rank)
        self.mlp = SwiGLU(spec.width, spec.mlp_width)

    def forward(
        self, h: Tensor, time: Tensor, film: Tensor | None, text: Tensor, visible: Tensor, rotation: Tensor
    ) -> Tensor:
        attention_film, mlp_film = (None, None) if film is None else film.unbind()
        w, gate = self.attention_modulation(h, time, attention_film)
        h = h + gate * self.attention(w, text, visible, rotation)
        w, gate = self.mlp_modulation(h, time, mlp_film)
        return h + gate * self.mlp(w)


class Generator(nn.Module):
    def __init__(self, spec: TTSModel) -> None:
        super().__init__()
        width, latent = spec.width, spec.codec.size
        self.heads, self.time_features, self.sequence = spec.heads, spec.time_features, SequenceGroup()
        self.text_encoder = spec.text.build()
        self.text_norm = RMSNorm(spec.text.width)
        self.time_mlp = nn.Sequential(
            *(nn.Linear(spec.time_features, width, bias=False), nn.SiLU()),
            *(nn.Linear(width, width, bias=False), nn.SiLU()),
            nn.Linear(width, 3 * width, bias=False),
        )
        self.input_proj, self.context_proj = nn.Linear(latent, width), nn.Linear(latent, width)
        self.span_proj, self.valid_proj = nn.Linear(1, width), nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.blocks))
        self.output_norm = RMSNorm(width)
        self.output_proj = nn.Linear(width, latent)
        if spec.speaker:
            size, hidden = spec.speaker.encoder.size, spec.speaker.film_width
            film = nn.Linear(hidden, spec.blocks * 2 * 2 * width)
            self.speaker_film = nn.Sequential(nn.Linear(size, hidden), nn.SiLU(), film)
            self.speaker_head = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, size))

    def split_sequence(self, group: SequenceGroup) -> None:
        for module in self.modules():
            if isinstance(module, Generator | JointAttention):
                module.sequence = group

    def all_frames(self, hidden: Tensor, valid: Tensor) -> Tensor:
        return self.sequence.whole(hidden)[:, : valid.shape[1]]

    def encode_text(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Apart from `forward`, so that several passes over one batch read its text once."""
        return self.text_norm(self.text_encoder(ids, mask))

    def predict_speaker(self, last_hidden: Tensor, valid: Tensor) -> Tensor:
        mean = (self.all_frames(last_hidden, valid) * valid[..., None]).sum(1) / valid.sum(1, keepdim=True)
        return self.speaker_head(mean).float()

    def forward(
        self, x: Tensor, context: Tensor, t: Tensor, span: Tensor, valid: Tensor, given: Conditioning
    ) -> Prediction:
        """x and context are [B, T, D], t is [B] with 0 for noise, and span and valid are boolean [B, T]."""
        rows, padded = len(x), self.sequence.pad(valid)
        x, context, span, m = (self.sequence.own(self.sequence.pad(y)) for y in (x, context, span, valid))
        m = m[..., None].float()
        h = self.input_proj(x).float() + self.context_proj(context)
        h = m * (h + self.span_proj(span[..., None].float()) + self.valid_proj(m))
        time = self.time_mlp(sinusoids(1000 * t, self.time_features)).view(rows, 3, 1, -1).transpose(0, 1)
        films: list[Tensor | None] = [None] * len(self.blocks)
        if given.speaker is not None:
            films = [*self.speaker_film(given.speaker).view(rows, len(self.blocks), 2, 2, 1, -1).movedim(0, 3)]
        visible = torch.cat([padded, given.text_visible], 1)
        rotation = self.sequence.own(rotation_table(padded.shape[1], self.heads, h.shape[-1] // self.heads, x.device))
        hidden = []
        for block, film in zip(self.blocks, films, strict=True):
            h = block(h, time, film, given.text, visible, rotation)
            hidden.append(h)
        return Prediction(self.all_frames(m * self.output_proj(self.output_norm(h)).float(), valid), hidden)


def initialize(generator: Any, name: str) -> None:
    module = generator.get_submodule(name)
    if name.startswith("text_encoder.bert"):
        generator.text_encoder.bert._init_weights(module)
    elif name in ("span_proj", "valid_proj"):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
    elif name == "speaker_film.2":
        # Zeros make stage 2 begin as exactly the stage-1 function.
        nn.init.zeros_(module.weight)
        nn.init.zeros_(module.bias)
    else:
        reset(generator, name)
