"""Reads a diffusers pipeline's configs, and loads its frozen components into the real pipeline class."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.hub.revisions import PinnedRevisions, PretrainedFolder
from runner.plugin import UserError

if TYPE_CHECKING:
    import torch

INDEX = "model_index.json"
_DENOISERS = ("unet", "transformer", "transformer_2")
_CONFIG_FILES = {**dict.fromkeys((*_DENOISERS, "vae"), "config.json"), "scheduler": "scheduler_config.json"}
_TEXT_COMPONENTS = ("text_encoder", "tokenizer", "processor")


@dataclass(frozen=True)
class PipelineLayout:
    """What a pipeline's folder says about it, without any weights."""

    source: str
    class_name: str
    index: dict[str, Any]
    """The contents of model_index.json."""
    configs: dict[str, dict[str, Any]]
    """The configs of the denoisers, the VAE and the scheduler, as they are in the files."""
    at_top_level: tuple[str, ...] = ()
    """The components that have no subfolder, as in the first DDPM repositories."""

    @classmethod
    def read(cls, source: str, revision: str | None, class_name: str | None = None) -> PipelineLayout:
        """Read a hub repository or a local folder. `class_name` replaces the pipeline class that it names."""
        return (_read_layout if source.startswith("/") else _read_hub_layout)(source, revision, class_name)

    @property
    def components(self) -> list[str]:
        """The names of the components that the folder holds."""
        return _components(self.index)

    @property
    def denoisers(self) -> tuple[str, ...]:
        """The components that train. Of two experts, the one for high noise comes first."""
        return tuple(name for name in _DENOISERS if name in self.configs)

    def subfolder(self, component: str) -> str:
        """Return the folder that holds this component, relative to the pipeline's."""
        return "" if component in self.at_top_level else component

    def config(self, component: str) -> dict[str, Any]:
        """Return the config of a denoiser, the VAE or the scheduler, with its class's defaults filled in."""
        parameters = inspect.signature(self.component_class(component).__init__).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty} | self.configs[component]

    def component_class(self, component: str) -> Any:
        """Return the diffusers or transformers class of this component."""
        return self._class(*self.index[component])

    @property
    def pipeline_class(self) -> Any:
        """The diffusers pipeline."""
        return self._class("diffusers", self.class_name)

    def misfit(self) -> str | None:
        """Return why the pipeline class cannot take the folder's components, as far as its signature shows."""
        parameters = inspect.signature(self.pipeline_class).parameters
        for name in self.denoisers:
            kind, parameter = self.index[name][1], parameters.get(name)
            if parameter is None or not (parameter.annotation is parameter.empty or kind in str(parameter.annotation)):
                return f"it takes no {kind} as its {name}"
        missing = (name for name in parameters if name.startswith(_TEXT_COMPONENTS) and name not in self.components)
        return next((f"it needs a {name}" for name in missing), None)

    def _class(self, library: str, name: str) -> Any:
        if name == "Qwen2VLProcessor":
            from runner.diffusion.encoders.qwen_processor import StillImageProcessor

            return StillImageProcessor
        if library not in ("diffusers", "transformers"):
            raise UserError(f"{self.source} needs {library}.{name}, but only diffusers and transformers are loaded.")
        if (found := getattr(module := importlib.import_module(library), name, None)) is None:
            raise UserError(f"{self.source} needs {name}, which {library} {module.__version__} does not have.")
        return found


def _components(index: dict[str, Any]) -> list[str]:
    """List the entries of model_index.json that are [library, class]. The others are the pipeline's own settings."""
    pairs = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    return [name for name, entry in pairs.items() if all(isinstance(part, str) for part in entry)]


def _read_layout(source: str, revision: str | None, class_name: str | None) -> PipelineLayout:
    root = PretrainedFolder(source, revision)
    if source.startswith("/") and not Path(source, INDEX).is_file():
        found = f"has no {INDEX}" if Path(source).exists() else "does not exist"
        remedy = " and give this file as model.single_file" if Path(source).is_file() else ""
        raise UserError(f"{source} {found}. Set model.pretrained to a diffusers pipeline's hub name or folder{remedy}.")
    if not isinstance(index := root.json(INDEX), dict) or not isinstance(index.get("_class_name"), str):
        raise UserError(f"{source}/{INDEX} names no pipeline class. Use a folder that save_pretrained wrote.")
    components = _components(index)
    files = {name: file for name, file in _CONFIG_FILES.items() if name in components}
    may_be_flat = set(components) == {"unet", "scheduler"}
    flat = tuple(name for name, file in files.items() if may_be_flat and not root.has(f"{name}/{file}"))
    configs = {name: root.json(file if name in flat else f"{name}/{file}") for name, file in files.items()}
    layout = PipelineLayout(source, class_name or index["_class_name"], index, configs, flat)
    if not layout.denoisers or "scheduler" not in configs:
        raise UserError(f"{source}/{INDEX} lists no scheduler, or neither a transformer nor a unet.")
    if quantized := [name for name in layout.denoisers if configs[name].get("quantization_config")]:
        raise UserError(f"The {quantized[0]} of {source} is quantized. Use the original, with precision.frozen.")
    return layout


_read_hub_layout = cache(_read_layout)


class FrozenComponents:
    """A pipeline's components other than its denoisers. Their versions are pinned at once, and they load on use."""

    def __init__(
        self,
        layout: PipelineLayout,
        revisions: PinnedRevisions,
        revision: str | None,
        device: torch.device,
        *,
        text_dtype: torch.dtype | str,
        vae_dtype: torch.dtype,
    ) -> None:
        """`text_dtype` may be "auto", for the dtype in which each encoder was published."""
        self.layout, self.device, self._text_dtype, self.vae_dtype = layout, device, text_dtype, vae_dtype
        # This resolves a hub revision, so the folders below need download nothing.
        revisions.file(layout.source, revision, INDEX)
        names = [name for name in layout.components if name not in layout.denoisers]
        self._folders = {name: revisions.folder(layout.source, revision, layout.subfolder(name)) for name in names}
        self._text_names = [name for name in names if name.startswith(_TEXT_COMPONENTS)]
        self._vision_names = [name for name in names if name not in (*self._text_names, "scheduler")]
        settings = {key: value for key, value in layout.index.items() if not key.startswith("_")}
        self.text_identity = [settings, str(text_dtype), [self._folders[name].identity for name in self._text_names]]
        self.vision_identity = [settings, str(vae_dtype), [self._folders[name].identity for name in self._vision_names]]

    @cached_property
    def text(self) -> Any:
        """The pipeline with only its tokenizers and text encoders."""
        return self._pipeline(self._text_names)

    @cached_property
    def vision(self) -> Any:
        """The pipeline with only its VAE, any image encoder, and the scheduler, which DDIMPipeline cannot lack."""
        return self._pipeline([*self._vision_names, "scheduler"])

    def for_sampling(self, denoisers: dict[str, torch.nn.Module]) -> Any:
        """Return a new pipeline around these denoisers, with everything but the text encoders."""
        return self._pipeline([*self._vision_names, "scheduler"], **denoisers)

    def _pipeline(self, names: Collection[str], **given: Any) -> Any:
        import diffusers

        diffusers.utils.logging.disable_progress_bar()
        kind, index = self.layout.pipeline_class, self.layout.index
        arguments = {}
        for name, parameter in inspect.signature(kind).parameters.items():
            if name in names:
                arguments[name] = self._load(name)
            elif name in index and name not in self.layout.components and index[name] != [None, None]:
                arguments[name] = index[name]
            elif parameter.default is parameter.empty:
                arguments[name] = None
        pipeline = kind(**arguments | given)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _load(self, name: str) -> Any:
        import torch

        kind, folder = self.layout.component_class(name), self._folders[name]
        if not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
            return folder.load(kind)
        if name == "vae":
            return folder.load_model(kind, self.device, torch_dtype=self.vae_dtype)
        return folder.load_model(kind, self.device, dtype=self._text_dtype if name in self._text_names else "auto")
