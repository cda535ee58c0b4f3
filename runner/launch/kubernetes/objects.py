"""Builds a job's Kubernetes objects: the Job, its Secret and its headless Service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runner.errors import Exit
from runner.launch import containers
from runner.launch.config import Kubernetes, Volume
from runner.launch.containers import escape_dollars
from runner.plugin import Job

Object = dict[str, Any]

CONTAINER = "runner"
JOB_LABEL = "app.kubernetes.io/instance"


def objects(job: Job, spec: Kubernetes, image: str, secrets: Mapping[str, str]) -> list[Object]:
    """Return the objects to create. The Job comes first, because it owns the others, which are deleted with it."""
    labels = {"app.kubernetes.io/name": "runner", JOB_LABEL: job.name}
    metadata = {"name": job.name, **({"namespace": spec.namespace} if spec.namespace else {}), "labels": labels}
    queue = {"kueue.x-k8s.io/queue-name": spec.queue} if spec.queue else {}
    template = {"metadata": {"labels": labels}, "spec": _pod(job, spec, image, bool(secrets))}
    batch = {
        "completionMode": "Indexed",
        "completions": job.nodes,
        "parallelism": job.nodes,
        # The agent on node 0 counts restarts. This limit only ends a Job whose pods cannot even start the agent.
        "backoffLimit": job.manifest.launch.restarts * job.nodes,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "Ignore", "onExitCodes": _exit_codes(Exit.STOPPED)},
                {"action": "FailJob", "onExitCodes": _exit_codes(Exit.FAILED, Exit.BAD_INPUT)},
            ]
        },
        "ttlSecondsAfterFinished": spec.keep_hours * 3600,
        "template": patched(template, spec.pod_patch),
    }
    annotations = {"runner/run": job.attempt.run_folder.uri}
    job_metadata = metadata | {"labels": labels | queue, "annotations": annotations}
    # The nodes must resolve each other's names before any of them is ready.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: job.name}}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": dict(secrets)}
    return [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": job_metadata, "spec": batch},
        *([secret] if secrets else []),
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]


def _exit_codes(*codes: int) -> Object:
    return {"containerName": CONTAINER, "operator": "In", "values": [int(code) for code in codes]}


def _pod(job: Job, spec: Kubernetes, image: str, has_secret: bool) -> Object:
    launch, resources = job.manifest.launch, job.manifest.resources
    volumes: list[tuple[str, Mapping[str, Any], bool]] = [
        ("/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": resources.shared_memory_in_limit}}, False),
        *((volume.path, _volume_source(volume), volume.read_only) for volume in spec.volumes),
        *((mount.path, {"hostPath": {"path": mount.path}}, mount.read_only) for mount in launch.mounts),
    ]
    variables = {
        **containers.plain_variables(job),
        "RUNNER_MASTER_ADDR": f"{job.name}-0.{job.name}",
        "RUNNER_REPLACED": "1",
        # Without a request a pod is guaranteed no cores, and its thread count should not depend on the machine.
        "RUNNER_CPUS": str(resources.cpus or 1),
    }
    limits = _without_empty({"memory": resources.memory, spec.gpu_resource: resources.gpu_count(job.manifest)})
    # Requested but not limited: throttling one rank stalls all, and exceeding a disk limit evicts the pod.
    request_only = _without_empty({"cpu": resources.cpus and str(resources.cpus), "ephemeral-storage": resources.disk})
    secrets = [*spec.env_from_secrets, *([job.name] if has_secret else [])]
    container = {
        "name": CONTAINER,
        "image": image,
        "command": containers.JOB_COMMAND,
        "args": [escape_dollars(argument) for argument in job.arguments],
        "env": [{"name": name, "value": escape_dollars(value)} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        "resources": _without_empty({"requests": limits | request_only, "limits": limits}),
        "volumeMounts": [
            {"name": f"volume-{number}", "mountPath": path, "readOnly": read_only}
            for number, (path, _, read_only) in enumerate(volumes)
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        "restartPolicy": "Never",
        "subdomain": job.name,
        "terminationGracePeriodSeconds": containers.stop_seconds(job),
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), spec.user),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_without_empty(container)],
        "volumes": [{"name": f"volume-{number}", **source} for number, (_, source, _) in enumerate(volumes)],
        "serviceAccountName": spec.service_account,
        "nodeSelector": spec.node_selector,
        "tolerations": spec.tolerations,
        "priorityClassName": spec.priority_class,
        "imagePullSecrets": [{"name": name} for name in spec.pull_secrets],
    }
    return _without_empty(pod) | {"automountServiceAccountToken": False, "enableServiceLinks": False}


def _volume_source(volume: Volume) -> Mapping[str, Any]:
    """Return the volume's source, with the claim of a read-only volume marked read-only too.

    Otherwise the kubelet changes the group of the volume's files to `fsGroup`, even under a read-only mount.
    """
    if volume.read_only and "persistentVolumeClaim" in volume.source:
        return patched(volume.source, {"persistentVolumeClaim": {"readOnly": True}})
    return volume.source


def _without_empty(table: Object) -> Object:
    return {key: value for key, value in table.items() if value}


def patched(base: Any, patch: Any) -> Any:
    """Return `base` with `patch` applied: tables merge, lists of named entries merge by name, other values replace."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: patched(base.get(key), value) for key, value in patch.items()}
    if (
        isinstance(base, list)
        and isinstance(patch, list)
        and all(isinstance(e, dict) and "name" in e for e in base + patch)
    ):
        merged = {_merge_key(entry): entry for entry in base}
        for entry in patch:
            merged[_merge_key(entry)] = patched(merged.get(_merge_key(entry)), entry)
        return list(merged.values())
    return patch


def _merge_key(entry: Object) -> str:
    # One volume may be mounted in several places.
    return entry.get("mountPath") or entry["name"]
