"""Tiny random transformers models with their tokenizers, data for them, and a manifest."""

import json

import torch
import transformers
from helpers import few_clips, hub_required
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.architectures import tiny_config
from runner.plugin import PinnedRevisions, read_audio
from runner.storage import Location

SPECIAL = ["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}<|end|>"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
PAIRS = [{"prompt": f"{n}{' ?' * (n % 5)} is", "completion": f" {word}"} for n, word in enumerate(_WORDS, 1)]
CHATS = [
    {"messages": [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["completion"]}]}
    for pair in PAIRS
]
_NO_DROPOUT = ("dropout", "dropout_rate", "attn_pdrop", "embd_pdrop", "resid_pdrop")

_MANIFEST = """
[model]
type = "transformers"
pretrained = "./model"
[data]
uri = "data"
[train]
steps = 4
global_batch = 6
micro_batch = 2
[optimizer]
lr = 1e-2
[checkpoint]
every = 2
[log]
every = 1
"""


def byte_tokenizer(template="<s> $A", chat_template=TEMPLATE):
    """Return a tokenizer with one token for each byte, and one for " t"."""
    symbols = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt"]
    inner = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("Ġ", "t")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": SPECIAL[3:]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=chat_template, **names)


def published(name):
    with hub_required():
        return PinnedRevisions({}).folder(name)


def write_rows(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_case(model_type, folder, **settings):
    """Write a model, its data and a manifest into `folder`, and return the manifest's path."""
    torch.manual_seed(0)
    if model_type == "whisper":
        network = _whisper(folder / "model")
        few_clips(folder / "data")
    else:
        default = tiny_config(model_type).to_dict()
        sizes = {
            key: 2 for key in ("num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers") if key in default
        }
        sizes |= {key: 0.0 for key in _NO_DROPOUT if key in default}
        sizes |= {key: 263 for key in ("vocab_size", "decoder_vocab_size") if key in default}
        sizes |= {"decoder_start_token_id": 0} if model_type == "t5" else {}
        config = tiny_config(model_type, **sizes | settings)
        config.get_text_config().vocab_size = 263
        is_pair = getattr(config, "is_encoder_decoder", False)
        network = auto_class(config).from_config(config)
        byte_tokenizer("$A </s>" if is_pair else "<s> $A").save_pretrained(folder / "model")
        write_rows(folder / "data", PAIRS if is_pair else CHATS)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 * parameter.requires_grad)
    network.save_pretrained(folder / "model")
    (folder / "run.toml").write_text(_MANIFEST)
    return folder / "run.toml"


def auto_class(config):
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    is_pair = getattr(config, "is_encoder_decoder", False)
    return transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM


def load(folder):
    """Load a model with transformers alone, and check that the files fit it exactly."""
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    network, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return network


def _whisper(folder):
    """Return a random Whisper for clips of up to 2 s, and save the published tokenizer for it."""
    source = published("openai/whisper-tiny")
    source.load(transformers.WhisperTokenizer).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in _WHISPER_SIZES.items()}
    config = source.load(transformers.AutoConfig, d_model=8, max_source_positions=100, **sizes)
    network = transformers.WhisperForConditionalGeneration(config)
    network.generation_config = source.load(transformers.GenerationConfig)
    return network


_WHISPER_SIZES = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}


def labelled(model_type, folder):
    """Return each row as a user of the Trainer would prepare it, without any code of the recipe's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if model_type == "t5":
        return [dict(tokenizer(pair["prompt"], text_target=pair["completion"])) for pair in PAIRS]
    if model_type == "whisper":
        processor, rows = transformers.WhisperProcessor.from_pretrained(folder, language="en", task="transcribe"), []
        for line in (folder.parent / "data/metadata.csv").read_text().splitlines()[1:]:
            name, text, _ = line.split(",")
            wave = read_audio(Location.of(folder.parent / "data" / name), 30, "").at(16000).numpy()
            features = processor(wave, sampling_rate=16000, return_tensors="pt").input_features[0]
            rows.append({"input_features": features, "labels": processor.tokenizer(text).input_ids[1:]})
        return rows
    rows = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(chat["messages"])["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]})
    return rows
