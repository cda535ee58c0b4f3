"""The LoRA of smollm2_lora.toml under other trainers.

    python -m benchmarks.baselines.trainers CHATS [ROWS [checkpointed]]

Without ROWS this is `transformers.Trainer` with its defaults, which pads each batch of 8 chats to the longest. With
ROWS it is TRL's `SFTTrainer`, which packs a step into three rows of 512 tokens and takes ROWS of them at a time.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokenized(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Return a chat's tokens, with labels for the assistant's turns and the token that ends each."""

    def tokens(count: int, *, prompt: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompt)["input_ids"]

    ids = tokens(len(messages))
    labels = [-100] * len(ids)
    for turn in range(1, len(messages), 2):
        # The template adds a newline after the end token.
        reply = slice(len(tokens(turn, prompt=True)), len(tokens(turn + 1)) - 1)
        labels[reply] = ids[reply]
    return {"input_ids": ids, "labels": labels}


def printing_tokens(base: Any, padding: int) -> Any:
    """Return a subclass of a trainer that prints, after each step, how many tokens other than padding it has seen."""

    class Printing(base):  # type: ignore[misc]
        tokens = 0

        def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            self.tokens += int((inputs["input_ids"] != padding).sum())
            return super().training_step(model, inputs, *arguments, **options)

        def log(self, *arguments: Any, **options: Any) -> None:
            print(f"step {self.state.global_step} tokens {self.tokens} {arguments[0]}", flush=True)

    return Printing


def main(chats: str, rows: str = "", checkpointed: str = "") -> None:
    torch.set_num_threads(2)
    # The model's own padding token also ends turns, so it could not be told from them.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_MODEL, pad_token="<|endoftext|>")
    data = [tokenized(tokenizer, json.loads(line)["messages"]) for line in Path(chats).read_text().splitlines()]
    network = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory(dir=Path(chats).parent) as folder:
        common: dict[str, Any] = {"output_dir": folder, "use_cpu": True, "max_steps": 1000, "logging_steps": 1}
        common |= {"disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
        if rows:
            import datasets
            import trl

            # Without a GPU, TRL's defaults of bf16 and activation checkpointing only slow it down.
            common |= {"bf16": False, "gradient_checkpointing": bool(checkpointed), "packing": True, "max_length": 512}
            common |= {"per_device_train_batch_size": int(rows), "gradient_accumulation_steps": 3 // int(rows)}
            trainer = printing_tokens(trl.SFTTrainer, tokenizer.pad_token_id)(
                network,
                trl.SFTConfig(**common),
                train_dataset=datasets.Dataset.from_list(data),
                processing_class=tokenizer,
                peft_config=lora,
            )
        else:
            trainer = printing_tokens(transformers.Trainer, tokenizer.pad_token_id)(
                peft.get_peft_model(network, lora),
                transformers.TrainingArguments(**common),
                transformers.DataCollatorForSeq2Seq(tokenizer),
                data,
            )
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
