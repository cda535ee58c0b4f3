"""Creates a job's Kubernetes objects, and inspects and deletes them later."""

from __future__ import annotations

import os
from functools import cache

from runner.errors import RunnerError, UserError, listing
from runner.launch import containers
from runner.launch.config import Kubernetes
from runner.launch.docker import Unreachable
from runner.launch.image import in_registry, wanted_image
from runner.launch.kubernetes.cluster import Cluster
from runner.launch.kubernetes.diagnosis import diagnose
from runner.launch.kubernetes.objects import CONTAINER, JOB_LABEL, Object, objects
from runner.plugin import Image, Job, JobHandle, JobState

_REQUESTS = {"cpu": "resources.cpus", "memory": "resources.memory"}
_connect = cache(lambda context, namespace, _kubeconfig: Cluster(context, namespace))


def _cluster(context: str | None, namespace: str | None) -> Cluster:
    return _connect(context, namespace, os.environ.get("KUBECONFIG"))


class KubernetesLauncher:
    """Submits through the API server, with the permissions that k8s/rbac.yaml lists."""

    def __init__(self, spec: Kubernetes) -> None:
        self._spec = spec
        self._mounted = [volume.path for volume in spec.volumes]

    def check(self, job: Job) -> list[str]:
        mounts = job.manifest.launch.mounts
        read_only = {v.path: v.read_only for v in self._spec.volumes} | {m.path: m.read_only for m in mounts}
        self._mounted, writable = list(read_only), [path for path in read_only if not read_only[path]]
        hidden = [
            f"{key}: {uri}"
            for key, uri in containers.required_locations(job)
            if uri[0] == "/" and not containers.is_under(uri, writable if key in containers.WRITABLE else self._mounted)
        ]
        if hidden:
            raise UserError(
                f"Pods cannot see these paths of this machine:\n{listing(hidden)}\n"
                'Move them to an object store (--runs s3://..., data.uri = "s3://..."), mount a volume that holds '
                "them at the same path (launch.kubernetes.volumes), or run --on compose."
            )
        containers.require_file_systems(job)
        containers.refuse_loopback_endpoint(job, "Give pods another address for it in launch.env.")
        host_paths = ['Note: launch.mounts become hostPath volumes, which "restricted" namespaces refuse.']
        notes = [*containers.credential_notes(job), *containers.shared_memory_notes(job), *self._request_warnings(job)]
        return [*notes, *(host_paths if mounts else [])]

    def _request_warnings(self, job: Job) -> list[str]:
        if not job.manifest.resources.gpu_count(job.manifest):
            return []
        # `pod_patch` may also set requests, so check the final pod. Kubernetes defaults a missing request to its limit.
        pod = objects(job, self._spec, "", {})[0]["spec"]["template"]["spec"]
        resources: Object = next((c.get("resources", {}) for c in pod["containers"] if c.get("name") == CONTAINER), {})
        requested = {*resources.get("requests", ()), *resources.get("limits", ())}
        missing = [key for name, key in _REQUESTS.items() if name not in requested]
        if not missing:
            return []
        return [
            f"Warning: this GPU pod does not set {' or '.join(missing)}. Without a CPU request it may starve its GPUs "
            "of data, and without a memory request it is the first to be evicted."
        ]

    def nodes_alone_see(self, uri: str) -> bool:
        return containers.is_under(uri, self._mounted) and not os.path.exists(uri)

    def render(self, job: Job, kept: Image | None) -> str:
        image = (kept or wanted_image(job.manifest.launch)).for_pods
        secrets = dict.fromkeys(containers.secret_names(job), "[secret]")
        return containers.as_yaml(*objects(job, self._spec, image, secrets))

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        cluster = _cluster(self._spec.context, self._spec.namespace)
        # A server-side dry run reports a missing permission or an invalid field before the slow image build.
        for body in objects(job, self._spec, "runner", dict.fromkeys(containers.secret_names(job), "")):
            cluster.create(body, dry_run=True)
        handle = {"context": cluster.context, "namespace": cluster.namespace, "server": cluster.server}
        return handle, in_registry(job.manifest.launch, kept)

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        assert image
        cluster = _cluster(self._spec.context, self._spec.namespace)
        secrets = {name: os.environ[name] for name in containers.secret_names(job)}
        first, *owned = objects(job, self._spec, image.for_pods, secrets)
        owner = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": job.name,
            "uid": cluster.create(first)["metadata"]["uid"],
        }
        try:
            for body in owned:
                cluster.create(body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}})
        except RunnerError:
            cluster.delete_job(job.name)
            raise

    def interrupt(self) -> bool:
        return False

    def inspect(self, handle: JobHandle) -> JobState | None:
        cluster = _cluster_of(handle)
        return diagnose(cluster.job(handle["id"]), cluster.pods(f"{JOB_LABEL}={handle['id']}"), cluster.last_warning)

    def release(self, handle: JobHandle) -> None:
        """Do nothing: finished pods hold no resources, and the cluster deletes the Job after `keep_hours`."""

    def remove(self, handle: JobHandle) -> None:
        _cluster_of(handle).delete_job(handle["id"])


def _cluster_of(handle: JobHandle) -> Cluster:
    """Connect to the cluster that the job was submitted to.

    It is identified by its server's address. On this machine it may have another context name, and the stored name may
    refer to another cluster.
    """
    try:
        cluster = _cluster(handle["context"], handle["namespace"])
    except Unreachable:
        cluster = _cluster(None, handle["namespace"])
    if cluster.server != handle["server"]:
        raise Unreachable(f"The run is on the cluster at {handle['server']}, for which there is no context here.")
    return cluster
