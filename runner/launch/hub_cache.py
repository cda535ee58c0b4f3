"""Where a job's containers keep what they download from the hub, so that a replacement need not fetch it again."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from runner.hub import mirror
from runner.manifest.fields import hub_names
from runner.runs.run import Run
from runner.storage import Location

if TYPE_CHECKING:
    from runner.plugin import Job

_USERS_OWN = ("HF_HOME", "HF_HUB_CACHE")


def hub_cache(job: Job) -> Location | None:
    """None if the job names no hub repository, or if `launch.env` places the cache itself."""
    launch = job.manifest.launch
    if launch.hub_cache:
        return Location.of(launch.hub_cache)
    if any(name in launch.env for name in _USERS_OWN) or not any(any(hub_names(stage)) for stage in job.stages):
        return None
    if launch.on == "compose":
        # As huggingface_hub finds it, which takes too long to import.
        home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        return Location.of(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
    return Run(job.attempt.run_folder).cache / "hub"


def hub_variables(cache: Location | None) -> dict[str, str]:
    if cache is None:
        return {}
    return {"HF_HUB_CACHE" if cache.is_local else mirror.VARIABLE: cache.uri}
