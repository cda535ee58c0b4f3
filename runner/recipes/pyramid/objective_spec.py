"""`[objective]` with type = "pyramid_flow". The defaults are the published settings."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.manifest.kinds import ObjectiveSpec
from runner.manifest.rules import wrong_model
from runner.manifest.spec import Conflicts, Count, Positive, Share, Spec
from runner.recipes.pyramid.model_specs import PyramidModel, pyramid_model

if TYPE_CHECKING:
    from runner.manifest.schema import Manifest
    from runner.train.draws import Slot
    from runner.train.interfaces import Objective


class Temporal(Spec):
    """Train one unit of frames at a time, on the earlier ones. The sync group's size is `data.repeat`."""

    unit_frames: Count = 1
    """In latent frames. Frame 0 is a unit by itself."""
    corruption: Share = 1 / 3
    """The most noise in the history."""
    rounds: Count = 1
    """A step's samples are cut into so many parts, each of which goes on to the next units."""

    def units(self, latent_frames: int) -> int:
        return 1 + (latent_frames - 1) // self.unit_frames

    def unit_counts(self, units: int, group: int, member: int, turn: int) -> tuple[int, int, int]:
        """For each stage, the unit that a group's member trains at a turn. Turns count from 1."""
        place = member + 1 + group * (turn % (units // group))
        return units + 1 - place, units + 1 - place, place


class PyramidObjective(ObjectiveSpec):
    boundaries: Annotated[list[Share], Field(min_length=2, max_length=7)] = Field(
        default_factory=lambda: [0, 1 / 3, 2 / 3, 1]
    )
    shares: list[Annotated[int, Field(ge=1, le=64)]] = Field(default_factory=lambda: [1, 2, 1])
    """How many of the samples each stage gets."""
    shift: Positive = 1.0
    gamma: Annotated[float, Field(gt=0, le=1 / 3)] = 1 / 3
    drop_text: Share = 0.1
    temporal: Temporal | None = None

    @property
    def cells(self) -> int:
        """What a latent's sides are multiples of, so that the coarsest stage has whole patches."""
        return 2 ** (len(self.boundaries) - 1)

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.pyramid.objective import StagedFlow

        return StagedFlow(self, manifest)

    def largest_slot(self, manifest: Manifest) -> Slot:
        from runner.recipes.pyramid.objective import StagedFlow
        from runner.train.draws import Slot

        train, objective = manifest.train, StagedFlow(self, manifest)
        steps, starts = pyramid_model(manifest).latent_frames, range(0, train.global_batch, train.micro_batch)
        slots = (Slot(step, steps, 0, range(at, at + train.micro_batch)) for step in range(steps) for at in starts)
        return max(slots, key=lambda slot: objective.unit_counts(slot)[-1] if self.temporal else 0)

    def check_model(self, manifest: Manifest) -> Conflicts:
        if isinstance(manifest.model, PyramidModel):
            yield from manifest.model.bucket_conflicts(manifest.data.buckets, self.cells)
        yield from wrong_model(self, manifest, PyramidModel, "Pyramid Flow")

    def check_stages(self, manifest: Manifest) -> Conflicts:
        ends = self.boundaries
        if (ends[0], ends[-1]) != (0, 1) or any(b - a < 0.01 for a, b in itertools.pairwise(ends)):
            yield "boundaries", f"found {ends}; expected numbers that rise from 0 to 1, by at least 0.01 each."
        elif len(self.shares) != len(ends) - 1:
            yield "shares", f"has {len(self.shares)} entries, but the boundaries make {len(ends) - 1} stages."
        elif (batch := manifest.train.micro_batch) % (total := sum(self.shares)):
            yield "/train.micro_batch", f"found {batch}; the stages' shares {self.shares} need a multiple of {total}."

    def check_temporal(self, manifest: Manifest) -> Conflicts:
        if (temporal := self.temporal) is None or not isinstance(manifest.model, PyramidModel):
            return
        frames, group, train = manifest.model.latent_frames, manifest.data.repeat, manifest.train
        if len(self.boundaries) != 4:
            yield "boundaries", "must make three stages, for which alone the temporal pyramid is defined."
        if frames == 1:
            yield "temporal", 'would do nothing with one frame. Remove it, as with unset = ["objective.temporal"].'
        elif (frames - 1) % temporal.unit_frames:
            yield (
                "temporal.unit_frames",
                f"found {temporal.unit_frames}, which does not divide {frames - 1} latent frames.",
            )
        elif (units := temporal.units(frames)) % group:
            yield "/data.repeat", f"found {group}, but a sync group's size must divide a clip's {units} units."
        if train.global_batch % (group * temporal.rounds * train.micro_batch) and temporal.rounds > 1:
            each = f"the {train.slots / group:g} micro-batches that a step has for each of data.repeat"
            yield "temporal.rounds", f"found {temporal.rounds}, which does not divide {each}."
