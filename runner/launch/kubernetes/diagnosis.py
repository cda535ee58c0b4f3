"""Works out from a Job and its pods why it is waiting, or why it failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runner.launch.kubernetes.objects import CONTAINER, Object
from runner.plugin import JobState

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def diagnose(job: Object | None, pods: list[Object], last_warning: Callable[[str], str]) -> JobState:
    """Return the Job's state and the reason for it. `last_warning` looks up an object's newest warning by name."""
    active = [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]
    if job is None:
        return JobState(bool(active), "Its Job was deleted.", exists=bool(active))
    conditions = _true_conditions(job)
    if "Suspended" in conditions:
        return JobState(True, "Its Job is suspended, as while it waits in a queue.")
    ended = conditions.keys() & {"Complete", "Failed"}
    # Only each node's newest pod matters. Older ones have been replaced.
    newest = {_node(pod): pod for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])}
    reasons = [f"Node {node} {why}" for node, pod in sorted(newest.items()) if (why := _pod_problem(pod, last_warning))]
    if not pods and not ended and (warning := last_warning(job["metadata"]["name"])):
        reasons = [f"Its pods cannot be created: {warning}"]
    if not reasons and "Failed" in conditions:
        reasons = [f"Its Job failed: {conditions['Failed'].get('message')}"]
    more = [f"{len(reasons) - 2} more nodes are not running either."] if len(reasons) > 2 else []
    return JobState(not ended or bool(active), " ".join([*(f"{reason.rstrip('.')}." for reason in reasons[:2]), *more]))


def _node(pod: Object) -> int:
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])


def _true_conditions(resource: Object) -> dict[str, Any]:
    return {c["type"]: c for c in resource["status"].get("conditions", []) if c["status"] == "True"}


def _is_ready(pod: Object) -> bool:
    return "Ready" in _true_conditions(pod)


def _pod_problem(pod: Object, last_warning: Callable[[str], str]) -> str:
    """Return why the pod is not running, as the rest of a sentence that starts "Node N". Empty if nothing is wrong."""
    status = pod["status"]
    if pod["metadata"].get("deletionTimestamp") and status.get("phase") == "Running" and not _is_ready(pod):
        return "is being deleted. On a dead machine it is replaced only once that Node is deleted or out of service"
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"is unschedulable: {condition.get('message', condition.get('reason'))}"
    if disruption := _true_conditions(pod).get("DisruptionTarget"):
        return f"was evicted: {disruption.get('message')}"
    states = [entry["state"] for entry in status.get("containerStatuses", []) if entry["name"] == CONTAINER]
    if waiting := states and states[0].get("waiting"):
        if waiting.get("reason") in _PULL_ERRORS:
            return f"cannot pull its image: {waiting.get('message')}"
        cause = waiting.get("message") or last_warning(pod["metadata"]["name"])
        return f"cannot start yet: {cause}" if cause else "is starting, and may have to pull its image"
    if ended := states and states[0].get("terminated"):
        if ended.get("reason") == "OOMKilled":
            return "ran out of memory: raise resources.memory"
        if ended["exitCode"]:
            detail = ended.get("message", "").strip().rpartition("\n")[2]
            return f"ended with code {ended['exitCode']}{f': {detail}' if detail else ''}"
    return f"failed: {status.get('message')}" if status.get("phase") == "Failed" and not states else ""
