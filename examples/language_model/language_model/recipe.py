"""The data, the loss and the sampler. None of them knows about ranks or checkpoints."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from runner.plugin import (
    MAIN,
    TOKENS,
    Assets,
    DataModule,
    Dataset,
    DatasetStats,
    Draws,
    Encoder,
    Features,
    GeneratedOutput,
    LossTerm,
    LossTerms,
    MicroBatch,
    Networks,
    Objective,
    PreparedBatch,
    PreparedData,
    PretrainedFolder,
    Row,
    Sampler,
    SampleShape,
    UserError,
)

IGNORED = -100
"""The label of padding, which `cross_entropy` leaves out."""


class Tokenize(Encoder):
    reads = ("text",)

    def __init__(self, folder: PretrainedFolder, max_tokens: int) -> None:
        self.folder, self.max_tokens = folder, max_tokens
        self.identity = ["tokens 1", folder.identity, max_tokens]
        self.truncations = [f"The text of {{rows}} is cut at model.max_tokens = {max_tokens}"]

    @cached_property
    def tokenizer(self) -> Any:
        return self.folder.load(AutoTokenizer)

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        ids = [*self.tokenizer(row["text"]).input_ids, self.tokenizer.eos_token_id]
        kept = ids[: self.max_tokens]
        return {"ids": torch.tensor(kept)}, SampleShape(length=len(kept), truncated=int(len(kept) < len(ids)))


class TextDataset(Dataset):
    def __init__(self, data: PreparedData, assets: Assets) -> None:
        self.data, self.assets = data, assets

    def __getitem__(self, row: int) -> Tensor:
        return self.data.features("tokens", row)["ids"]


class TextDataModule(DataModule):
    def __init__(self, folder: PretrainedFolder, max_tokens: int, assets: Assets) -> None:
        self.encoders, self.assets = {"tokens": Tokenize(folder, max_tokens)}, assets

    def dataset(self, data: PreparedData, stats: DatasetStats) -> Dataset:
        return TextDataset(data, self.assets)


class NextTokenPrediction(Objective[Tensor]):
    def prepare(self, batch: Sequence[Tensor], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Tensor]:
        tokens = sum(map(len, batch))
        ids = pad_sequence(list(batch), batch_first=True, padding_value=IGNORED)
        return PreparedBatch(ids, {"cross_entropy": tokens - len(batch), TOKENS: tokens})

    def loss(self, phase: str, networks: Networks, inputs: Tensor, carry: dict[str, Tensor]) -> LossTerms:
        # Padding is on the right, where causal attention hides it from the real tokens.
        logits = networks[MAIN](input_ids=inputs.clamp(min=0), use_cache=False).logits[:, :-1]
        total = F.cross_entropy(logits.flatten(0, 1).float(), inputs[:, 1:].flatten(), reduction="sum")
        return {"cross_entropy": LossTerm(total)}


class GreedySampler(Sampler):
    def __init__(self, folder: PretrainedFolder, max_new_tokens: int, device: torch.device) -> None:
        self.tokenizer, self.max_new_tokens, self.device = folder.load(AutoTokenizer), max_new_tokens, device

    def check(self, prompt: str) -> None:
        if not self.tokenizer(prompt).input_ids:
            raise UserError("A prompt is empty. Give some text to continue.")

    def generate(self, network: nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        ids = self.tokenizer(prompt).input_ids
        for _ in range(self.max_new_tokens):
            logits = network(input_ids=torch.tensor([ids], device=self.device), use_cache=False).logits
            if (token := int(logits[0, -1].argmax())) == self.tokenizer.eos_token_id:
                break
            ids.append(token)
        return GeneratedOutput(".txt", self.tokenizer.decode(ids, skip_special_tokens=True).encode())
