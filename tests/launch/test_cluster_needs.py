"""What a job on a cluster needs: a hub cache, resource requests, shared memory and gloo's network interface."""

import os
import socket
from types import SimpleNamespace

import pytest
from dry_runs import GPUS, dry_run, kubernetes_with_a_volume, rendered
from helpers import ROOT, STAGE1

from runner.agent.environment import worker_environment
from runner.agent.network import resolve_host
from runner.launch.commands import RendezvousEndpoint
from runner.manifest.resolve import resolve

TOKENIZER = "model.text.tokenizer=some/tokenizer"


@pytest.fixture
def on_a_volume(store):
    return (*kubernetes_with_a_volume(store), "unset=init")


def pod_of(*settings):
    pod = rendered(*settings)[0]["spec"]["template"]["spec"]
    return pod, {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}


def test_pods_cache_hub_downloads_in_the_store_or_where_configured(store, on_a_volume):
    assert pod_of(*on_a_volume, TOKENIZER)[1]["HF_HUB_CACHE"] == f"{store.folder}/.cache/hub"
    assert "HF_HUB_CACHE" not in pod_of(*on_a_volume)[1]
    assert "HF_HUB_CACHE" not in pod_of(*on_a_volume, TOKENIZER, "launch.env.HF_HOME=/mine")[1]
    assert pod_of(*on_a_volume, "launch.hub_cache=s3://bucket/hub")[1]["RUNNER_HUB_MIRROR"] == "s3://bucket/hub"
    refused = dry_run(*on_a_volume, "launch.hub_cache=/on/no/volume")
    assert refused.code == 2 and "launch.hub_cache: /on/no/volume" in refused.err


def test_compose_mounts_this_machines_hub_cache_without_its_token(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    (service,) = rendered("launch.on=compose", "unset=init", TOKENIZER)[0]["services"].values()
    writable = {volume["target"] for volume in service["volumes"] if not volume["read_only"]}
    assert writable == {store.folder.uri, f"{tmp_path}/hf/hub"} and not (tmp_path / "hf").exists()
    assert service["environment"]["HF_HUB_CACHE"] == f"{tmp_path}/hf/hub"


def test_a_gpu_pod_without_requests_gets_a_warning(on_a_volume):
    def warning(*settings):
        result = dry_run(*on_a_volume, *settings)
        assert result.code == 0
        return result.err.partition("Warning: this GPU pod does not set ")[2].partition(". ")[0]

    assert warning(*GPUS) == "resources.cpus or resources.memory"
    assert warning(*GPUS, "resources.cpus=8") == "resources.memory"
    patch = 'launch.kubernetes.pod_patch={spec.containers=[{name="runner", resources.limits.memory="8Gi"}]}'
    assert not warning(*GPUS, "resources.cpus=8", patch) and not warning()


def test_shared_memory_fits_inside_the_memory_limit(on_a_volume):
    settings = ("resources.memory=8Gi", "resources.shared_memory=16Gi", "resources.disk=50Gi")
    pod, _ = pod_of(*on_a_volume, *settings)
    assert pod["volumes"][0]["emptyDir"]["sizeLimit"] == "4096Mi"
    assert pod["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "50Gi"
    assert "so it gets 4096Mi" in dry_run(*on_a_volume, *settings).err
    assert rendered("launch.on=compose", *settings)[0]["services"]["node0"]["shm_size"] == 4 << 30


@pytest.mark.parametrize("file", sorted((ROOT / "manifests/full").glob("*.toml")), ids=lambda file: file.stem)
def test_a_full_size_manifest_declares_its_resources(file):
    resources = resolve(file).manifest.resources
    assert resources.gpu_memory and resources.memory and resources.cpus and resources.disk
    assert resources.shared_memory_in_limit == resources.shared_memory


def test_gloo_uses_the_interface_that_leads_to_node_0(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"fast0": [SimpleNamespace(address="127.0.0.1")], "other": []})
    manifest = resolve(STAGE1, ["parallel.nodes=2", "launch.on=external"]).manifest

    def interface(address):
        return worker_environment(manifest, RendezvousEndpoint(1, "node0", 1, address)).get("GLOO_SOCKET_IFNAME")

    assert interface(resolve_host("localhost")) == "fast0" and interface(None) is None
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "mine")
    assert interface("127.0.0.1") == "mine"

    def unknown(*arguments, **keywords):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert resolve_host("node0") is None
