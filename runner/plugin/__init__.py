"""The public API for components: models, objectives, samplers, exporters and the rest. See docs/plugins.md.

Import every name from here; the modules behind it may move. Each is loaded on first use, so that validating a manifest
imports no torch.
"""

import ast
import importlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.distributed.sequence import SequenceGroup
    from runner.distributed.shards import Shard, Shards
    from runner.distributed.world import World
    from runner.errors import EncoderOverflow, Skipped, Unreadable, UserError, listing, suggest
    from runner.hub.assets import Assets, FrozenEncoderCopy
    from runner.hub.folders import read_pretrained
    from runner.hub.revisions import PinnedRevisions, PretrainedFolder
    from runner.hub.serialization import write_streamed
    from runner.hub.weights import (
        CastWeights,
        ChainedWeights,
        InMemoryWeights,
        RenamedWeights,
        WeightSource,
        meta_tensor,
        read_tensors,
    )
    from runner.media.animations import write_gif
    from runner.media.arrays import read_array, read_arrays
    from runner.media.audio import Audio, read_audio
    from runner.media.files import READER_VERSION, File, LoadedFile
    from runner.media.images import as_tensor, cover, read_image
    from runner.media.video import Video, frames_in, is_video, read_video, write_video
    from runner.plugin.config.data import PRIOR_ROLE, Buckets, DataSource, OrderSpec, Pixels
    from runner.plugin.config.exporter import ExporterSpec
    from runner.plugin.config.launcher import LauncherSpec
    from runner.plugin.config.lora import Lora
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.config.model import Column, Initializer, Join, ModelSpec
    from runner.plugin.config.objective import ObjectiveSpec
    from runner.plugin.config.optimizer import OptimizerSpec, ScheduleSpec
    from runner.plugin.config.parallel import Footprint, ParallelSpec
    from runner.plugin.config.rules import (
        heads_conflict,
        lora_scale_conflict,
        model_of,
        stage_conflicts,
        suits_fp8,
        wrong_model,
    )
    from runner.plugin.config.sampler import MetricSpec, SamplerSpec
    from runner.plugin.config.spec import (
        WEIGHT_FILES,
        BelowOne,
        Component,
        ConfigErrors,
        Depth,
        LegacyDefault,
        NameOrUri,
        NonNegativeFloat,
        NonNegativeInt,
        Operational,
        PositiveFloat,
        PositiveInt,
        Proportion,
        Spec,
        Structural,
        Trajectory,
        Uri,
    )
    from runner.plugin.data import (
        BatchEncoder,
        BucketRange,
        DataModule,
        Dataset,
        DatasetStats,
        Encoder,
        Example,
        Features,
        LoadedRow,
        PreparedData,
        Row,
        RowIndex,
        SampleShape,
    )
    from runner.plugin.draws import Draws, MicroBatch, normal
    from runner.plugin.engine import Engine
    from runner.plugin.launcher import Image, Job, JobHandle, JobState, Launcher
    from runner.plugin.objective import (
        EMA_NETWORK,
        MAIN,
        TOKENS,
        LossTerm,
        LossTerms,
        Metric,
        Networks,
        Objective,
        PreparedBatch,
    )
    from runner.plugin.order import BucketRows, RowStream
    from runner.plugin.records import EmbeddedFile, ReadOptions, Record, SourcePart
    from runner.plugin.sampler import CACHED, EvalSample, GeneratedOutput, SampleMetric, Sampler, Score
    from runner.plugin.stored_run import StoredAttempt, StoredRun
    from runner.plugin.template import Template
    from runner.plugin.tracker import TrackedSample, Tracker
    from runner.storage import Location

__all__ = [
    "CACHED",
    "EMA_NETWORK",
    "MAIN",
    "PRIOR_ROLE",
    "READER_VERSION",
    "TOKENS",
    "WEIGHT_FILES",
    "Assets",
    "Audio",
    "BatchEncoder",
    "BelowOne",
    "BucketRange",
    "BucketRows",
    "Buckets",
    "CastWeights",
    "ChainedWeights",
    "Column",
    "Component",
    "ConfigErrors",
    "DataModule",
    "DataSource",
    "Dataset",
    "DatasetStats",
    "Depth",
    "Draws",
    "EmbeddedFile",
    "Encoder",
    "EncoderOverflow",
    "Engine",
    "EvalSample",
    "Example",
    "ExporterSpec",
    "Features",
    "File",
    "Footprint",
    "FrozenEncoderCopy",
    "GeneratedOutput",
    "Image",
    "InMemoryWeights",
    "Initializer",
    "Job",
    "JobHandle",
    "JobState",
    "Join",
    "Launcher",
    "LauncherSpec",
    "LegacyDefault",
    "LoadedFile",
    "LoadedRow",
    "Location",
    "Lora",
    "LossTerm",
    "LossTerms",
    "Manifest",
    "Metric",
    "MetricSpec",
    "MicroBatch",
    "ModelSpec",
    "NameOrUri",
    "Networks",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Objective",
    "ObjectiveSpec",
    "Operational",
    "OptimizerSpec",
    "OrderSpec",
    "ParallelSpec",
    "PinnedRevisions",
    "Pixels",
    "PositiveFloat",
    "PositiveInt",
    "PreparedBatch",
    "PreparedData",
    "PretrainedFolder",
    "Proportion",
    "ReadOptions",
    "Record",
    "RenamedWeights",
    "Row",
    "RowIndex",
    "RowStream",
    "SampleMetric",
    "SampleShape",
    "Sampler",
    "SamplerSpec",
    "ScheduleSpec",
    "Score",
    "SequenceGroup",
    "Shard",
    "Shards",
    "Skipped",
    "SourcePart",
    "Spec",
    "StoredAttempt",
    "StoredRun",
    "Structural",
    "Template",
    "TrackedSample",
    "Tracker",
    "Trajectory",
    "Unreadable",
    "Uri",
    "UserError",
    "Video",
    "WeightSource",
    "World",
    "as_tensor",
    "cover",
    "frames_in",
    "heads_conflict",
    "is_video",
    "listing",
    "lora_scale_conflict",
    "meta_tensor",
    "model_of",
    "normal",
    "read_array",
    "read_arrays",
    "read_audio",
    "read_image",
    "read_pretrained",
    "read_tensors",
    "read_video",
    "stage_conflicts",
    "suggest",
    "suits_fp8",
    "write_gif",
    "write_streamed",
    "write_video",
    "wrong_model",
]


@cache
def _modules() -> dict[str, str]:
    """Read which module defines each name from the imports above, so that they are listed only once."""
    nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
    return {name.name: node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}


# Hidden from type checkers, which would otherwise accept any misspelt import.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_modules()[name]), name)

    def __dir__() -> list[str]:
        return __all__
