"""What a model's config.json says about how to train it, and the rules for `[model]` that depend on that."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from torch import nn

from runner.plugin import PretrainedFolder, UserError, suggest

if TYPE_CHECKING:
    from runner.recipes.transformers.config import TransformersModel

Task = Literal["causal", "seq2seq", "speech"]

_DEFAULT_MAX_TOKENS = 2048
_MAPPINGS = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "speech": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
}
_TURNED_OFF: tuple[str, ...] = (
    "layerdrop",
    "encoder_layerdrop",
    "decoder_layerdrop",
    "apply_spec_augment",
    "output_router_logits",
)
_TURNED_OFF += ("rescale_every",)
"""LayerDrop would make ranks call different blocks, SpecAugment draws from NumPy's global generator, which a resume
does not restore, the routers' auxiliary loss is not part of the objective, and RWKV rescales its weights in place."""
_BIDIRECTIONAL = ("bert-generation", "cpmant", "xlnet")
"""transformers lists these as causal models, but their tokens attend to later ones."""
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model's config, with the settings of `[model]` applied."""

    spec: TransformersModel
    published: dict[str, Any]
    """The contents of config.json."""
    config: Any
    task: Task
    turned_off: list[str]
    """The config's training-time options that this recipe has disabled."""

    def construct(self) -> Any:
        """Return transformers' own network, in float32, with its output head tied as the published weights have it."""
        kind = getattr(transformers, _MAPPINGS[self.task])[type(self.config)]
        # A multimodal checkpoint's causal class may be its language model alone.
        config = self.config if isinstance(self.config, kind.config_class) else self.config.get_text_config()
        network = kind._from_config(copy.deepcopy(config), dtype=torch.float32)
        # T5's config class always asks for tying, and `from_pretrained` unties when it finds both tensors.
        stated = self.published | self.spec.config
        if stated.get("tie_word_embeddings") is False or stated.get("scale_decoder_outputs") is False:
            head = network.get_output_embeddings()
            if head.weight is network.get_input_embeddings().weight:
                head.weight = nn.Parameter(torch.empty_like(head.weight))
        return network

    @cached_property
    def meta_network(self) -> Any:
        """transformers' own network on the meta device, for reading its structure."""
        with torch.device("meta"):
            return self.construct()

    @property
    def context_length(self) -> int | None:
        """The most positions that the decoder has, if it has a limit."""
        text = self.config.get_text_config()
        limits = (getattr(text, key, None) for key in ("max_target_positions", "max_position_embeddings"))
        return next((limit for limit in limits if limit and limit > 0), None)

    @property
    def max_tokens(self) -> int:
        return self.spec.max_tokens or min(_DEFAULT_MAX_TOKENS, self.context_length or _DEFAULT_MAX_TOKENS)

    @cached_property
    def has_pluggable_attention(self) -> bool:
        """Whether the network uses PyTorch's fused attention through transformers' attention interface."""
        network = self.meta_network
        return network.config._attn_implementation == "sdpa" and network._can_set_attn_implementation()

    @cached_property
    def packing_conflict(self) -> str | None:
        """Why samples that share a sequence could influence each other, or None if they cannot."""
        if self.task != "causal":
            return "is not a causal language model"
        network, text = self.meta_network, self.config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or ())
        has_convolutions = any(isinstance(module, nn.Conv1d) for module in network.get_decoder().modules())
        if has_convolutions or not kinds <= _ATTENTION_LAYERS:
            return "has layers other than plain attention that mix tokens"
        takes_positions = "position_ids" in inspect.signature(network.forward).parameters
        # A network that can use FlashAttention passes its mask on without looking at it.
        passes_mask_on = network._supports_attention_backend and network._supports_flash_attn
        if not (takes_positions and passes_mask_on and self.has_pluggable_attention):
            return "computes attention or positions in its own way"
        return None

    @property
    def packs(self) -> bool:
        return self.spec.packing is not False and self.packing_conflict is None


def read_architecture(spec: TransformersModel) -> Architecture:
    """Return the spec's architecture, or raise `UserError` if the recipe cannot train it as the spec says."""
    folder = PretrainedFolder(spec.pretrained, spec.revision)
    if not spec.pretrained.startswith("/"):
        return _cached(spec.model_dump_json(), type(spec), None)
    if folder.has("adapter_config.json") and not folder.has("config.json"):
        raise UserError(f"{folder} holds a peft adapter. Give it as init.from, and its base model as model.pretrained.")
    return _cached(spec.model_dump_json(), type(spec), folder.file("config.json").read_bytes())


@lru_cache(maxsize=8)
def _cached(spec_json: str, kind: type[TransformersModel], local_config: bytes | None) -> Architecture:
    """Read a config once for each process, because every read of a hub model is a request."""
    spec = kind.model_validate_json(spec_json)
    folder = PretrainedFolder(spec.pretrained, spec.revision)
    published = folder.json()
    if (model_type := published.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UserError(
            f'{folder} has the model_type "{model_type}", which transformers {transformers.__version__} does not '
            "know. runner runs no code from a model's repository, so such a model needs a plugin or a [script]."
        )
    if "quantization_config" in published:
        raise UserError(f'{folder} is quantized already. Use the original model, with precision.frozen = "nf4".')
    config = _with_overrides(folder, spec.config)
    turned_off = [key for key in _TURNED_OFF if getattr(config, key, None)]
    for key in turned_off:
        if key in spec.config:
            raise UserError(f"model.config.{key} is not supported. Remove it.")
        setattr(config, key, type(getattr(config, key))(0))
    architecture = Architecture(spec, published, config, _task_of(config, folder), turned_off)
    _require_fit(architecture)
    return architecture


def _with_overrides(folder: PretrainedFolder, overrides: dict[str, Any]) -> Any:
    from huggingface_hub.errors import StrictDataclassError

    config = folder.load(transformers.AutoConfig, trust_remote_code=False)
    for key, value in overrides.items():
        if not (hasattr(config, key) or key == "decoder_start_token_id"):
            raise UserError(f"model.config.{key}: {folder} has no such setting. {suggest(key, config.to_dict())}")
        try:
            # TOML reads 0 as an integer, where the config's field may be a float.
            is_float = isinstance(getattr(config, key, None), float) and type(value) is int
            setattr(config, key, float(value) if is_float else value)
        except StrictDataclassError as error:
            raise UserError(f"model.config.{key}: {' '.join(str(error).split())}") from error
    return config


def _task_of(config: Any, folder: PretrainedFolder) -> Task:
    if config.model_type == "whisper":
        return "speech"
    task: Task = "seq2seq" if getattr(config, "is_encoder_decoder", False) else "causal"
    # BERT and its like have a causal class too, but their published weights attend to later tokens.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_bidirectional = task == "causal" and (is_masked or config.model_type in _BIDIRECTIONAL)
    is_bidirectional |= config.model_type == "encoder-decoder" and not getattr(config.decoder, "is_decoder", True)
    if is_bidirectional or type(config) not in getattr(transformers, _MAPPINGS[task]):
        raise UserError(
            f'{folder} is a "{config.model_type}" model. This recipe trains causal language models, text '
            "sequence-to-sequence models and Whisper. Other models need a plugin or a [script]."
        )
    return task


def _require_fit(architecture: Architecture) -> None:
    spec, is_speech = architecture.spec, architecture.task == "speech"
    if (limit := architecture.context_length) and architecture.max_tokens > limit:
        raise UserError(f"model.max_tokens is {spec.max_tokens}, but {spec.pretrained} has {limit} positions.")
    if spec.reads == ("text" if is_speech else "audio"):
        raise UserError(f'model.reads is "{spec.reads}", which {spec.pretrained} does not read. Remove that key.')
    if spec.language and not is_speech:
        raise UserError(f"model.language is for Whisper, and would do nothing for {spec.pretrained}. Remove it.")
    if spec.chat_template and architecture.task != "causal":
        raise UserError(f"model.chat_template is for causal language models, unlike {spec.pretrained}. Remove it.")
    if spec.packing is True and (reason := architecture.packing_conflict):
        raise UserError(f'model.packing is true, but {spec.pretrained} {reason}. Use "auto".')
