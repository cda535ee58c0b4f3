"""The recipe's loss against transformers' own: over architectures, packed and padded, and against its Trainer."""

import pytest
import torch
import transformers
from helpers import column, rows_read, train
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers_runs import labelled, load, published, write_case

from benchmarks import architectures
from runner.manifest.resolve import resolve
from runner.models.random_init import RandomInit
from runner.plugin import MAIN, Draws, MicroBatch, meta_tensor, read_tensors
from runner.recipes.transformers.samples import TokenSample
from runner.train.memory.trace import trace

ARCHITECTURES = {
    "gpt2": "packed",  # Conv1D, tied, learned positions
    "mistral": "packed",  # a sliding window
    "mixtral": "packed",  # experts that are stacked on loading
    "cohere": "packed",  # scaled logits
    "gpt_neox": "packed",  # a renamed output head
    "gemma2": "padded",  # capped logits
    "gemma3": "padded",  # a multimodal checkpoint
    "mamba": "padded",
    "t5": "padded",
    "marian": "padded",  # a bias on the logits, and positions that no file holds
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_batch_gives_transformers_loss_on_each_sample_alone(tmp_path, model_type):
    assert architectures.compare(model_type, tmp_path) == ARCHITECTURES[model_type]


def test_the_comparison_notices_attention_across_samples(tmp_path, monkeypatch):
    from runner.recipes.transformers.attention import Packing

    separate = Packing.of
    joined = lambda lengths: separate([sum(lengths)])._replace(positions=separate(lengths).positions)  # noqa: E731
    monkeypatch.setattr(Packing, "of", joined)
    assert architectures.compare("llama", tmp_path).startswith("wrong: the loss")


def test_packing_chunks_and_micro_batches_change_only_the_rounding(store, tmp_path):
    manifest = write_case("llama", tmp_path)
    plain = train(store, manifest, "model.packing=false", "objective.chunk_tokens=0", "train.micro_batch=1")
    for settings in (("model.packing=false",), ("objective.chunk_tokens=3", "train.activation_checkpointing=true")):
        run = train(store, manifest, "train.micro_batch=6", *settings)
        for key in ("loss", "grad_norm"):
            assert column(run, key) == pytest.approx(column(plain, key), rel=1e-5)
    assert column(run, "perplexity") == pytest.approx(torch.tensor(column(run, "loss")).exp().tolist(), rel=1e-5)


class LiveLogits(TorchDispatchMode):
    """Finds the most rows of logits that exist at once."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.storages, self.peak = vocabulary, {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        from torch.multiprocessing.reductions import StorageWeakRef

        result = operation(*arguments, **(keywords or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.ndim > 1 and tensor.shape[-1] == self.vocabulary:
                self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.numel() // self.vocabulary
        self.storages = {storage: rows for storage, rows in self.storages.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.storages.values()))
        return result


@pytest.mark.parametrize("head_trains", [True, False])
def test_a_long_batch_never_has_all_its_logits_and_gets_the_same_gradients(tmp_path, head_trains):
    def measure(chunk_tokens):
        manifest = resolve(path, [f"objective.chunk_tokens={chunk_tokens}"]).manifest
        objective, micro_batch = manifest.objective.build(manifest), MicroBatch(0, 1, 0, range(32))
        batch = [TokenSample(torch.arange(64), torch.arange(64) > 0)] * 32
        inputs = objective.prepare(batch, micro_batch, Draws(0, micro_batch)).inputs
        with LiveLogits(263) as logits:
            loss = objective.loss("main", {MAIN: network}, inputs, {})["cross_entropy"].sum / tokens
            gradients = torch.autograd.grad(loss, [p for p in network.parameters() if p.requires_grad])
        return logits.peak, gradients

    path, tokens = write_case("llama", tmp_path), 32 * 63
    network = resolve(path).manifest.model.build()
    network.lm_head.requires_grad_(head_trains)
    (whole, expected), (chunked, gradients) = measure(0), measure(32)
    assert whole >= 2 * tokens and chunked <= tokens / 8
    torch.testing.assert_close(gradients, expected)


def trainer_losses(network, rows, folder, lr):
    def collate(batch):
        def padded(key, value):
            return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row[key]) for row in batch], True, value)

        return {key: padded(key, -100 if key == "labels" else 0) for key in batch[0]}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=6,
        learning_rate=lr,
        lr_scheduler_type="linear",
        warmup_steps=3,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = InOrder(network, arguments, collate, rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("llama", False),
        ("gpt2", True),
        ("t5", False),
        pytest.param("whisper", True, marks=pytest.mark.full),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", True, marks=pytest.mark.exhaustive),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", False, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_twenty_steps_give_the_losses_of_the_trainer(store, tmp_path, model_type, lora):
    is_published, folder = "/" in model_type, tmp_path / "model"
    manifest, lr = write_case("llama" if is_published else model_type, tmp_path), 1e-4 if is_published else 3e-3
    settings = ["train.steps=20", f"optimizer.lr={lr}", "optimizer.clip_norm=1", "checkpoint.every=100"]
    settings += ["schedule.type=linear", "schedule.warmup_steps=3", *["lora.rank=4", "lora.alpha=8"] * lora]
    if is_published:
        folder = published(model_type).file("model.safetensors").parent
        settings.append(f"model.pretrained={model_type}")
    with rows_read() as order:
        run = train(store, manifest, *settings)
    network, rows = load(folder), labelled(model_type, folder)
    if lora:
        network = get_peft_model(network, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        for name, parameter in network.base_model.model.named_parameters():
            if "lora_A" in name:
                metas = {f"model/{name.replace('.default', '')}": meta_tensor(parameter.shape)}
                (parameter.data,) = read_tensors(RandomInit(run.latest().spec.manifest, metas), metas).values()
    expected = trainer_losses(network, [rows[row] for row in order[-120:]], tmp_path / "trainer", lr)
    print(
        "largest difference",
        max(abs(ours - theirs) for ours, theirs in zip(column(run, "loss"), expected, strict=True)),
    )
    assert column(run, "loss") == pytest.approx(expected, abs=1e-4) and expected[-1] < expected[0] - 0.05


def test_a_training_step_does_not_gather_the_ema(tmp_path):
    manifest = resolve(write_case("llama", tmp_path), ["ema.decay=0.9", "model.max_tokens=8"]).manifest
    assert [name for name, sizes in trace(manifest, "fp32").sizes.items() if sizes.called] == [MAIN]
