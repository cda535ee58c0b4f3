"""Where a job's containers cache Hugging Face Hub downloads, so that a replacement container need not repeat them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from runner.hub import mirror
from runner.manifest.fields import hub_names
from runner.runs.run import Run
from runner.storage import Location

if TYPE_CHECKING:
    from runner.plugin import Job

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")


def hub_cache(job: Job) -> Location | None:
    """Return the cache's location. None if the job uses no hub repository, or if `launch.env` sets the location."""
    launch = job.manifest.launch
    if launch.hub_cache:
        return Location.of(launch.hub_cache)
    if any(name in launch.env for name in _CACHE_VARIABLES) or not any(any(hub_names(stage)) for stage in job.stages):
        return None
    if launch.on == "compose":
        # This repeats huggingface_hub's lookup, because that package is slow to import.
        home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        return Location.of(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
    return Run(job.attempt.run_folder).cache / "hub"


def hub_variables(cache: Location | None) -> dict[str, str]:
    """Return the environment variables that point workers to the cache. A remote cache is used as a mirror."""
    if cache is None:
        return {}
    return {"HF_HUB_CACHE" if cache.is_local else mirror.VARIABLE: cache.uri}
