"""What the container launchers have in common: a job's paths, environment variables and secrets, and YAML output."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

import yaml

from runner.errors import UserError
from runner.launch.hub_cache import hub_cache, hub_variables
from runner.manifest.fields import path_settings
from runner.plugin import Job
from runner.plugin.config.launch import Launch
from runner.plugin.config.script import ScriptManifest
from runner.remote import S3_SCHEMES
from runner.storage import DEMO_SCHEME, Location, holds_credentials

JOB_COMMAND = ["python", "-P", "-m", "runner.launch.job"]
STORE, HUB_CACHE = "the run store", "launch.hub_cache"
WRITABLE = (STORE, HUB_CACHE)
GRACE_MARGIN_SECONDS = 30
"""Time after the workers' grace period for the agent to report how they ended."""

_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL")
_S3_SETTINGS = (*_ENDPOINTS, "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED")
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "FSSPEC_S3_KEY", "FSSPEC_S3_SECRET")
_FILE_SYSTEMS = {"gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "abfss": "adlfs", "az": "adlfs"}


def stop_seconds(job: Job) -> int:
    """Return how long a node may need between SIGTERM and its exit. A script's last upload follows its grace period."""
    manifest, is_remote = job.manifest, not job.attempt.run_folder.is_local
    upload = manifest.script.upload_seconds if is_remote and isinstance(manifest, ScriptManifest) else 0
    return manifest.launch.grace_seconds + upload + GRACE_MARGIN_SECONDS


def required_locations(job: Job) -> list[tuple[str, str]]:
    """Return (setting, path or URI) for everything that the job reads or writes, except its own code."""
    store = job.attempt.run_folder.parent
    found = [(STORE, store.uri)]
    if (cache := hub_cache(job)) and not is_under(cache.uri, [store.uri]):
        found.append((HUB_CACHE, cache.uri))
    for stage in job.stages:
        for key, uri in path_settings(stage):
            if key[0] in ("init", "helper_adapter") and (job.has_checkpoint or uri.endswith(".toml")):
                continue
            if key[0] not in ("launch", "script") and not uri.startswith(DEMO_SCHEME):
                # The files that a metadata table lists are in its folder, so the job needs the whole folder.
                folder = uri.rpartition("/")[0] if key[0] == "data" and os.path.isfile(uri) else uri
                found.append((".".join(key), Location.of(folder).uri))
    return list(dict.fromkeys(found))


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Return whether `path` is one of the folders, or inside one."""
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _uses_s3(job: Job) -> bool:
    return any(uri.startswith(S3_SCHEMES) for _, uri in required_locations(job))


def plain_variables(job: Job) -> dict[str, str]:
    """Return the containers' non-secret environment variables."""
    forwarded = {name: os.environ[name] for name in _S3_SETTINGS if name in os.environ} if _uses_s3(job) else {}
    if secret := [name for name, value in forwarded.items() if holds_credentials(value)]:
        raise UserError(f"{secret[0]} contains a password. Give keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    # The CUDA base image requests all of the machine's GPUs, and gets them where NVIDIA's runtime is the default.
    no_gpus = {} if job.manifest.resources.gpu_count(job.manifest) else {"NVIDIA_VISIBLE_DEVICES": "void"}
    return forwarded | no_gpus | hub_variables(hub_cache(job)) | job.manifest.launch.env


def secret_names(job: Job) -> list[str]:
    """Return the names of the environment variables that the containers receive as secrets."""
    keys = _S3_KEYS if _uses_s3(job) and job.manifest.launch.forward_credentials else ()
    named = [name for stage in job.stages for name in stage.launch.secrets]
    return sorted({*named, *(name for name in keys if name in os.environ)})


def credential_notes(job: Job) -> list[str]:
    if _uses_s3(job) and job.manifest.launch.forward_credentials and not set(secret_names(job)) & set(_S3_KEYS):
        return ["Note: AWS_ACCESS_KEY_ID is not set here, so the containers need their own access to S3."]
    return []


def shared_memory_notes(job: Job) -> list[str]:
    resources = job.manifest.resources
    if resources.shared_memory_in_limit == resources.shared_memory:
        return []
    return [
        f"Note: /dev/shm counts towards resources.memory = {resources.memory}, so it gets "
        f"{resources.shared_memory_in_limit} and not resources.shared_memory = {resources.shared_memory}."
    ]


def image_may_have(launch: Launch, library: str) -> bool:
    """Return whether `launch.packages` names an optional library, or the image is the user's own and so unknown."""
    return bool(launch.image) or any(library in package for package in launch.packages)


def require_file_systems(job: Job) -> None:
    """Raise if the job uses a URI whose fsspec package is not in the image."""
    for key, uri in required_locations(job):
        library = _FILE_SYSTEMS.get(uri.partition("://")[0])
        if library and not image_may_have(job.manifest.launch, library):
            raise UserError(f'{key}: the image cannot open {uri}. Add "{library}" to launch.packages.')


def refuse_loopback_endpoint(job: Job, hint: str) -> None:
    """Raise if the S3 endpoint is a loopback address. `hint` tells the user how to fix that for this launcher."""
    for name, value in plain_variables(job).items():
        host = urlsplit(value).hostname or "" if name in _ENDPOINTS else ""
        if host in ("localhost", "::1") or host.startswith("127."):
            raise UserError(f"{name} is {value}, which in a container is the container itself. {hint}")


def escape_dollars(text: str) -> str:
    """Escape $ as $$, because Compose and Kubernetes both expand variables in commands and values."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Also quotes strings such as 1e-3 and 089, which Go's YAML parser reads as numbers although PyYAML does not."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][\w.+-]*$"), list("-+.0123456789"))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"[yYnN]$"), list("yYnN"))


def as_yaml(*documents: Mapping[str, Any]) -> str:
    # The JSON round trip turns subclasses into plain types, and unshares objects that YAML would write as aliases.
    return yaml.dump_all(json.loads(json.dumps(documents)), Dumper=_Dumper, sort_keys=False, width=120).rstrip()
