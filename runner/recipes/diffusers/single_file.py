"""Reads a denoiser from one file in the original's layout, with the converter of diffusers' `from_single_file`.

`from_single_file` itself would cast every tensor to one dtype, and so hold the whole denoiser in each rank's memory.
Its converters only rename and slice, so here the tensors stay views of the memory-mapped file.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.hub.adapter_reading import holds_adapter
from runner.hub.files import open_weights
from runner.hub.weights import mismatches
from runner.plugin import InMemoryWeights, Location, UserError, WeightSource
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.original_names import CHECKPOINT_PREFIX

_PREFIXES = (CHECKPOINT_PREFIX, "diffusion_model.")
_QUANTIZATION = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale\w*|comfy_quant|quant_state|absmax|qweight)\b")
"""Matches the tensors that ComfyUI, bitsandbytes and Nunchaku store beside quantized weights."""
_UNQUANTIZED = "Use the bf16 or fp16 file. To save memory, precision.frozen quantizes it while it loads."


def read_single_file(path: Path, component: str, model: DiffusersModel) -> WeightSource:
    """Return a denoiser's weights under diffusers' names. Any VAE and text encoders in the file are not read."""
    layout, network = model.layout(), model.build_on_meta()
    denoiser: Any = network.get_submodule(component) if len(layout.denoisers) > 1 else network
    expected, tensors = denoiser.state_dict(), _denoiser_tensors(path, layout.configs["scheduler"])
    wrong = f"{path} is not the {component} of {model.pretrained}, a {type(denoiser).__name__}"
    remedy = "model.pretrained must be the pipeline that the file was made for."
    if not expected.keys() <= tensors.keys():
        try:
            tensors = _converted(tensors, denoiser, path)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else f"diffusers cannot convert it ({error})"
            raise UserError(f"{wrong}: {reason}. {remedy}") from error
    ignored = getattr(denoiser, "_keys_to_ignore_on_load_unexpected", None) or ()
    weights = InMemoryWeights(
        {key: t for key, t in tensors.items() if key in expected or not any(re.search(p, key) for p in ignored)}
    )
    if problems := mismatches(expected, weights.meta_tensors):
        raise UserError(f"{wrong}:\n{problems}\n{remedy}")
    return weights


def _denoiser_tensors(path: Path, scheduler: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the denoiser's tensors in the file, memory-mapped and without a prefix."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. model.single_file names one .safetensors or .ckpt file.")
    if Location.of(path).read(4) == b"GGUF":
        raise UserError(f"{path} is a GGUF file, whose weights cannot be read. {_UNQUANTIZED}")
    file = open_weights(Location.of(path))
    if "v_pred" in file.meta_tensors and scheduler.get("prediction_type") != "v_prediction":
        raise UserError(
            f"{path} is marked as a v-prediction model, but the scheduler of model.pretrained is not. Use a copy of "
            'that pipeline with "prediction_type": "v_prediction" in scheduler/scheduler_config.json.'
        )
    # A pickled checkpoint nests its tensors, as in "state_dict/NAME". ComfyUI marks variants with empty tensors.
    tensors = {name.removeprefix("state_dict/"): t for name, t in file.mapped_tensors().items() if t.numel()}
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in tensors)), "")
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    if holds_adapter(InMemoryWeights(tensors)):
        raise UserError(f"{path} holds an adapter, not a whole denoiser. Give it as init.from.")
    for name, tensor in tensors.items():
        if _QUANTIZATION.search(name) or (name.endswith(".weight") and not tensor.is_floating_point()):
            raise UserError(f"{path} is already quantized ({name}), and its scales cannot be applied. {_UNQUANTIZED}")
    return tensors


def _converted(tensors: Mapping[str, Tensor], denoiser: Any, path: Path) -> dict[str, Tensor]:
    """Return the tensors under diffusers' names. Those that the converter leaves over keep theirs."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    names = [kind.__name__ for kind in type(denoiser).__mro__ if kind.__name__ in SINGLE_FILE_LOADABLE_CLASSES]
    if not names:
        raise UserError(
            f"{path} does not have diffusers' names for a {type(denoiser).__name__}, and diffusers converts no other "
            "layout for that class. Use a pipeline's folder as model.pretrained, without model.single_file."
        )
    # The UNet's converter wants the prefix, and leaves its input whole. The others remove what they have converted.
    prefix = CHECKPOINT_PREFIX if names[0] == "UNet2DConditionModel" else ""
    checkpoint = {prefix + name: tensor for name, tensor in tensors.items()}
    convert: Any = SINGLE_FILE_LOADABLE_CLASSES[names[0]]["checkpoint_mapping_fn"]
    with _NoCopyInTrivialCat():
        converted = convert(checkpoint=checkpoint, config=dict(denoiser.config))
    used = {tensor.data_ptr() for tensor in converted.values() if tensor is not None}
    left_over = {name: tensor for name, tensor in checkpoint.items() if tensor.data_ptr() not in used}
    return left_over | {name: tensor for name, tensor in converted.items() if tensor is not None}


class _NoCopyInTrivialCat(TorchFunctionMode):
    """Makes `torch.cat([x])` return x. The FLUX and SD3 converters would otherwise copy every q, k and v."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return args[0][0] if func is torch.cat and len(args[0]) == 1 else func(*args, **kwargs or {})
