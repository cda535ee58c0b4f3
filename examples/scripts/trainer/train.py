"""Teaches a tiny, randomly initialized GPT-2 to count, with `transformers.Trainer`. It downloads nothing.

It takes the options of `TrainingArguments`, saves on SIGTERM, and resumes from its latest complete checkpoint.
"""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

VOCABULARY, LENGTH = 64, 16


class SaveOnSigterm(TrainerCallback):
    """Saves and stops at the end of the step in which any rank got SIGTERM."""

    def __init__(self) -> None:
        self.terminated = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))

    def on_step_end(self, args, state, control, **_):
        stopping = torch.tensor(int(self.terminated), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(stopping)
        if stopping:
            control.should_save = control.should_training_stop = True


class ReportMetrics(TrainerCallback):
    """Passes the logged metrics on to `runner status`, `runner metrics` and `runner ls --metric`."""

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            with open(os.environ["RUNNER_METRICS_FILE"], "a") as file:
                print(json.dumps({**logs, "step": state.global_step, "steps": state.max_steps}), file=file)


def latest_checkpoint(folder: str) -> str | None:
    """Return the newest checkpoint that has its trainer_state.json, which Trainer writes last."""
    complete = [file.parent for file in Path(folder).glob("checkpoint-*/trainer_state.json")]
    return str(max(complete, key=lambda path: int(path.name.removeprefix("checkpoint-")))) if complete else None


def main() -> None:
    callbacks = [SaveOnSigterm(), ReportMetrics()]
    parser = HfArgumentParser(TrainingArguments)
    # Without use_cpu, processes that have no GPU would each train alone.
    parser.set_defaults(use_cpu=not torch.cuda.is_available())
    (args,) = parser.parse_args_into_dataclasses()

    set_seed(args.seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False))
    rows = [(torch.arange(LENGTH) + start) % VOCABULARY for start in range(512)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model=model, args=args, train_dataset=data, callbacks=callbacks)

    checkpoint = latest_checkpoint(args.output_dir)
    if trainer.is_world_process_zero():
        print(f"Resuming from {Path(checkpoint).name}." if checkpoint else "Starting from scratch.")
    trainer.train(resume_from_checkpoint=checkpoint)
    if trainer.state.global_step == trainer.state.max_steps:
        trainer.save_model(f"{args.output_dir}/final")


if __name__ == "__main__":
    main()
