"""tuned.py under Lightning's Trainer, without its progress bar and checkpoints. It takes the same arguments."""

import copy
import os
import sys
from pathlib import Path
from typing import Any

import lightning
import torch

from benchmarks.baselines.tuned import Batch, Infilling, batches, optimizer_of


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, generator: Any, log_every: int) -> None:
        super().__init__()
        self.model, self.log_every = Infilling(generator), log_every
        self.live: Any = list(self.model.parameters())
        self.ema = copy.deepcopy(self.live)

    def training_step(self, batch: Batch) -> torch.Tensor:
        self.log("loss", loss := self.model(*batch))
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        torch._foreach_lerp_(self.ema, self.live, 0.01)
        if self.global_step % self.log_every == 0:
            self.print(f"step {self.global_step}", flush=True)

    def configure_optimizers(self) -> Any:
        optimizer, schedule = optimizer_of(self.model)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(file: str, log_every: str) -> None:
    generator, rows = torch.load(file, weights_only=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=1,
        gradient_clip_val=1.0,
        log_every_n_steps=int(log_every),
        default_root_dir=Path(file).parent,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(generator, int(log_every)), batches(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
