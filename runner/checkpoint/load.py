"""Decides which weights a run starts with: those of its newest valid checkpoint, or else its initial weights.

Each initial tensor comes from the first of these that has it: `init.from`, the model's pretrained weights, random
initialization. This module only supplies weight sources. The caller owns the networks and copies the weights in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from runner.checkpoint.frozen import frozen_weights, require_same_frozen, write_frozen
from runner.checkpoint.helper_weights import helper_weights
from runner.checkpoint.init_weights import InitWeights, checked_pretrained_weights
from runner.checkpoint.shard_files import CheckpointReader
from runner.checkpoint.state import TrainingState
from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import KEY, Assets, FrozenEncoderCopy, RunAssets
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, WeightSource
from runner.models.meta_model import MetaModel, frozen_tensors
from runner.models.random_init import RandomInit
from runner.plugin import EMA_NETWORK, Manifest
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint
from runner.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class TrainedWeights:
    """Sources for the tensors that training changes."""

    weights: WeightSource
    """Trained parameters and persistent buffers."""
    ema: WeightSource = field(default_factory=ChainedWeights)
    """An EMA tensor that this source lacks starts as a copy of the live one."""
    optimizer: WeightSource | None = None


@dataclass(frozen=True, kw_only=True)
class Restored:
    """The point at which training starts."""

    step: int
    state: TrainingState
    corrupt: dict[int, str] = field(default_factory=dict)
    """The newer checkpoints that were skipped: the reason, by step."""


@dataclass(frozen=True, kw_only=True)
class _Initial:
    """The sources of a run that has no checkpoint."""

    init: InitWeights | None
    pretrained: WeightSource
    revisions: PinnedRevisions
    weights: WeightSource
    """The helper adapter, and every parameter: from `init`, else from `pretrained`, else random."""
    frozen_to_store: dict[str, Tensor]
    """Meta tensors of the frozen weights that do not come from `pretrained`, and that the run must therefore store."""


class Restorer:
    """Supplies a starting rank with its assets, its frozen weights and its trained weights.

    All ranks construct it and call `assets`, `frozen_weights` and `restore` together, in that order.
    """

    def __init__(
        self, *, attempt: Attempt, manifest: Manifest, meta_models: Mapping[str, MetaModel], scratch: Path, world: World
    ) -> None:
        self._attempt, self._manifest, self._scratch, self._world = attempt, manifest, scratch, world
        self._run = Run(attempt.run_folder)
        self._meta_models = meta_models
        self._candidates = world.from_main(self._find_candidates)

    def assets(self) -> Assets:
        """Return the assets of the checkpoint or of `init.from`.

        Initial weights that do not fit the networks are rejected here, before any network has memory.
        """
        stored, _ = self._run.newest_valid(lambda checkpoint: checkpoint.state()["assets"], self._candidates)
        if stored is not None:
            return RunAssets(stored, self._run.folder)
        init = self._initial.init
        if init is None or not init.encoders:
            return init.assets if init else {}
        checksums = self._world.from_main(lambda: self._copy_encoders(init))
        return RunAssets({**init.assets, KEY: checksums}, self._run.folder)

    def frozen_weights(self) -> WeightSource:
        """Return the weights that do not train. A run without a checkpoint first stores its own copy of them."""
        source, _ = self._run.newest_valid(lambda checkpoint: frozen_weights(self._run, checkpoint), self._candidates)
        return _RequiredWeights(self._store_initial_frozen() if source is None else source)

    def restore(self, load: Callable[[TrainedWeights], None]) -> Restored:
        """Pass the trained weights to `load`, and return the step and the state that belong to them.

        Checksums are verified as files are read, so a checkpoint can turn out to be corrupt in the middle of `load`.
        `load` is then called again with the checkpoint before it.
        """
        say = self._world.say
        checkpoint, corrupt = self._run.newest_valid(partial(self._load_on_all_ranks, load=load), self._candidates)
        for step, reason in corrupt.items():
            say(f"Skipping the checkpoint of step {step}, which is corrupt: {reason}.")
        if checkpoint:
            say(f"Resuming from step {checkpoint.step}.")
            return Restored(step=checkpoint.step, state=TrainingState.load(checkpoint.state()), corrupt=corrupt)
        if self._attempt.number > 1:
            say("This run has never saved a checkpoint, so it begins at step 0.")
        return Restored(step=0, state=self._load_initial(load))

    def _find_candidates(self) -> list[Checkpoint]:
        """List the checkpoints to try, and read the newest one's JSON files. Rank 0 does this for all ranks."""
        if candidates := self._run.candidates():
            candidates[0].prefetch()
        return candidates

    def _load_on_all_ranks(self, checkpoint: Checkpoint, load: Callable[[TrainedWeights], None]) -> Checkpoint:
        """Load a checkpoint, and raise on every rank if any rank finds it corrupt: ranks read different files."""
        corruption = None
        try:
            require_same_frozen(self._run, checkpoint)
            stored = TrainedWeights(
                weights=CheckpointReader(checkpoint, "weights"),
                ema=CheckpointReader(checkpoint, "ema"),
                optimizer=CheckpointReader(checkpoint, "optimizer"),
            )
            self._require_same_tensors(checkpoint, stored.weights)
            load(stored)
        except CorruptCheckpoint as error:
            corruption = str(error)
        if corruption := self._world.first(corruption):
            raise CorruptCheckpoint(corruption)
        return checkpoint

    def _require_same_tensors(self, checkpoint: Checkpoint, weights: WeightSource) -> None:
        """Compare names and shapes, since a plugin's network may have changed after the checkpoint was saved."""
        expected = {(key, meta.shape) for model in self._meta_models.values() for key, meta in model.changing.items()}
        stored = {(key, meta.shape) for key, meta in weights.meta_tensors.items()}
        if changed := expected ^ stored:
            raise UserError(f"{checkpoint.folder} does not fit the installed recipe: see {min(changed)[0]}.")

    @cached_property
    def _initial(self) -> _Initial:
        manifest, init = self._manifest, None
        models = [model for name, model in self._meta_models.items() if name != EMA_NETWORK]
        with _reading_parent():
            if manifest.init:
                parent = self._attempt.read("inputs")["parent"]
                init = InitWeights.of(parent, manifest.init, manifest, models[0], self._scratch, self._world)
            pretrained, revisions = checked_pretrained_weights(init, models, manifest, self._world)
        helper = helper_weights(manifest, models[0], self._scratch, self._world)
        inherited = init.weights if init else ChainedWeights()
        parameters = {key: meta for model in models for key, meta in model.parameters().items()}
        random = RandomInit(manifest, parameters, inherited, pretrained)
        return _Initial(
            init=init,
            pretrained=pretrained,
            revisions=revisions,
            weights=ChainedWeights(helper, inherited, pretrained, random),
            frozen_to_store={
                key: meta
                for key, meta in frozen_tensors(self._meta_models).items()
                if key in inherited.meta_tensors or key not in pretrained.meta_tensors
            }
            | dict(helper.meta_tensors),
        )

    def _copy_encoders(self, init: InitWeights) -> dict[str, str]:
        """Copy the parent's frozen encoders into this run, and return their checksums by name."""
        with _reading_parent():
            return {
                name: FrozenEncoderCopy.write(self._run.folder, read()).checksum for name, read in init.encoders.items()
            }

    def _store_initial_frozen(self) -> WeightSource:
        initial = self._initial
        if not initial.frozen_to_store:
            return initial.pretrained
        with _reading_parent():
            self._world.from_main(
                lambda: write_frozen(self._run, self._attempt, initial.weights, initial.frozen_to_store)
            )
        return ChainedWeights(CheckpointReader(self._run.checkpoints.frozen, "weights"), initial.pretrained)

    def _load_initial(self, load: Callable[[TrainedWeights], None]) -> TrainingState:
        initial = self._initial
        with _reading_parent():
            load(TrainedWeights(weights=initial.weights, ema=initial.init.ema if initial.init else ChainedWeights()))
        needs_pretrained = any(key not in initial.frozen_to_store for key in frozen_tensors(self._meta_models))
        return TrainingState(
            frozen_identity=self._run.checkpoints.frozen.identity if initial.frozen_to_store else None,
            pretrained_revisions=initial.revisions.known if needs_pretrained else None,
        )


class _RequiredWeights:
    """Reports a corrupt file of frozen weights to the user. All checkpoints share them, so there is no fallback."""

    def __init__(self, source: WeightSource) -> None:
        self._source, self.meta_tensors = source, source.meta_tensors

    def fill(self, targets: Shards) -> None:
        try:
            self._source.fill(targets)
        except CorruptCheckpoint as error:
            raise UserError(f"{error}. Every checkpoint of this run needs that file, so restore it.") from error


@contextmanager
def _reading_parent() -> Iterator[None]:
    """Report a corrupt checkpoint of the parent run as a problem with `init.from`."""
    try:
        yield
    except CorruptCheckpoint as error:
        raise UserError(
            f"init.from: {error}. Restore it, or choose another init.step. "
            "To train an earlier stage again, remove its run with runner rm --force."
        ) from error
