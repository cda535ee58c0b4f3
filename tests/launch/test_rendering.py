"""What the container launchers would submit, and what they refuse. These tests need no Docker engine."""

import io
import os
import socket
import tarfile

import pytest
import yaml
from dry_runs import GPUS, KUBERNETES, dry_run, kubernetes_with_a_volume, rendered
from helpers import ROOT, STAGE2, cli, options, resume, train

from runner.errors import UserError
from runner.launch import context
from runner.launch.context import BuildContext
from runner.launch.kubernetes.diagnosis import diagnose
from runner.launch.submit import plan_resume
from runner.manifest.resolve import amend, resolve_launch
from runner.plugin import Image


@pytest.fixture
def on_a_volume(store):
    return kubernetes_with_a_volume(store)


def test_compose_gives_each_node_its_own_gpus_and_mounts_what_the_run_needs(store, tmp_path):
    data = tmp_path / "my $HOME: data"
    data.symlink_to(ROOT / "runner/demo/speech")
    resources = ("resources.memory=1Gi", "resources.shared_memory=512Mi", "resources.cpus=6")
    (project,) = rendered("launch.on=compose", f"data.uri={data}/metadata.csv", *GPUS, *resources)
    first, second = project["services"].values()
    assert [node["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for node in (first, second)] == [
        ["0", "1", "2", "3"],
        ["4", "5", "6", "7"],
    ]
    assert (second["mem_limit"], second["shm_size"], second["cpus"]) == (1 << 30, 1 << 29, 6)
    assert second["user"] == f"{os.getuid()}:{os.getgid()}" and second["environment"]["RUNNER_NODE_RANK"] == "1"
    assert {(v["source"], v["target"], v["read_only"]) for v in second["volumes"]} == {
        (store.folder.uri, store.folder.uri, False),
        (str(data.resolve()), str(data).replace("$", "$$"), True),
    }
    assert not store.folder.exists()


def test_every_kubernetes_setting_reaches_the_job(on_a_volume):
    settings = {
        "namespace": "ml",
        "service_account": "trainer",
        'node_selector."example.org/pool"': "h100",
        "tolerations": '[{key="gpu", operator="Exists"}]',
        "priority_class": "low",
        "queue": "team",
        "pull_secrets": '["login"]',
        "env_from_secrets": '["keys"]',
        "pod_patch": '{metadata.annotations.a="b", spec.containers=[{name="runner", env=[{name="X", value="1"}]}]}',
    }
    more = (*GPUS, "resources.cpus=24", "resources.memory=200Gi", "launch.grace_seconds=100", "launch.env.A=$(B)")
    job, service = rendered(*on_a_volume, *more, *(f"launch.kubernetes.{k}={v}" for k, v in settings.items()))
    template, name = job["spec"]["template"], job["metadata"]["name"]
    pod, (container,) = template["spec"], template["spec"]["containers"]

    assert job["metadata"]["namespace"] == service["metadata"]["namespace"] == "ml"
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert (job["spec"]["completionMode"], job["spec"]["completions"], service["spec"]["clusterIP"]) == (
        "Indexed",
        2,
        "None",
    )
    assert (pod["serviceAccountName"], pod["priorityClassName"], pod["subdomain"]) == ("trainer", "low", name)
    assert (pod["nodeSelector"], pod["tolerations"]) == (
        {"example.org/pool": "h100"},
        [{"key": "gpu", "operator": "Exists"}],
    )
    assert pod["imagePullSecrets"] == [{"name": "login"}] and container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert pod["terminationGracePeriodSeconds"] > 100 and template["metadata"]["annotations"] == {"a": "b"}
    limits = {"memory": "200Gi", "nvidia.com/gpu": 4}
    assert container["resources"] == {"requests": limits | {"cpu": "24.0"}, "limits": limits}
    variables = {entry["name"]: entry["value"] for entry in container["env"]}
    assert (variables["A"], variables["X"], variables["RUNNER_MASTER_ADDR"]) == ("$$(B)", "1", f"{name}-0.{name}")
    assert container["image"].startswith("example.org/team/runner:")
    assert pod["volumes"][1]["persistentVolumeClaim"] == {"claimName": "work"}


@pytest.mark.parametrize("launcher", ["compose", "kubernetes"])
def test_a_dry_run_names_secrets_and_never_shows_them(on_a_volume, monkeypatch, launcher):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    result = dry_run(*on_a_volume, f"launch.on={launcher}", 'launch.secrets=["HF_TOKEN"]')
    assert "HF_TOKEN" in result.out and "hunter2" not in result.out + result.err
    monkeypatch.delenv("HF_TOKEN")
    assert "Export it first" in dry_run(*on_a_volume, f"launch.on={launcher}", 'launch.secrets=["HF_TOKEN"]').err


def test_a_path_that_pods_cannot_see_is_refused_with_suggested_fixes(store):
    result = cli("launch", STAGE2, *options("--set", [*KUBERNETES, f"data.uri={ROOT / 'runner/demo/speech'}"]))
    assert result.code == 2 and "Building" not in result.err
    for part in ("data.uri: /", f"the run store: {store.folder}", "s3://", "launch.kubernetes.volumes", "--on compose"):
        assert part in result.err


def test_data_that_only_the_pods_can_see_is_not_checked_locally(on_a_volume, store):
    assert dry_run(*on_a_volume, f"data.uri={store.folder.parent}/elsewhere").code == 0
    assert dry_run(f"data.uri={store.folder.parent}/elsewhere").code == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["launch.on=kubernetes"], "launch.registry: is missing"),
        (["launch.kubernetes.namespce=a"], 'Did you mean "namespace"'),
        (['launch.kubernetes.volumes=[{path="/a"}]'], 'entry 1 lacks the key "source"'),
        (["resources.memory=4GB"], '"64Gi"'),
        (["resources.gpus=2"], "expected 1"),
        (['launch.packages=["Runner>=1"]'], "must not name runner"),
        (['launch.packages=["--index-url x"]'], "expected a requirement"),
        (['launch.packages=["a @ https://token@example.org/a.zip"]'], "must not hold credentials"),
        (["launch.base_image=--privileged"], "launch.base_image"),
        (["launch.on=compose", 'launch.mounts=[{path="/no/such/folder"}]'], "cannot be mounted"),
    ],
)
def test_a_wrong_launch_setting_is_refused(store, settings, message):
    result = dry_run(*settings)
    assert result.code == 2 and message in result.err and "token@" not in result.err


def test_a_missing_engine_or_cluster_is_a_one_line_error(store, on_a_volume, tmp_path, monkeypatch):
    def error(*settings):
        result = cli("launch", STAGE2, *options("--set", settings))
        assert result.code == 2 and result.err.count("\n") == 1 and not store.runs()
        return result.err

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "Docker is not installed" in error("launch.on=compose")
    assert "no usable Kubernetes context" in error(*on_a_volume)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cluster = {"name": "c", "cluster": {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}}
        contexts = [{"name": "c", "context": {"cluster": "c"}}]
        (tmp_path / "kubeconfig").write_text(
            yaml.dump({"clusters": [cluster], "contexts": contexts, "current-context": "c"})
        )
        assert "does not answer" in error(*on_a_volume)


def test_the_tag_depends_on_the_images_inputs_and_nothing_else(tmp_path, monkeypatch):
    def tag(*settings):
        return BuildContext.of(resolve_launch(settings)).tag()

    (tmp_path / "pyproject.toml").write_text("")
    package = f'launch.packages=["{tmp_path}"]'
    tags = [tag(), tag("launch.base_image=other"), tag('launch.packages=["einops"]'), tag(package)]
    (tmp_path / ".env").write_text("TOKEN=hunter2")
    assert tag(package) == tags[-1] and tag("launch.build.network=host", "launch.registry=a.org/b") == tags[0]
    (tmp_path / "model.py").write_text("")
    tags.append(tag(package))

    tree = context._tree
    monkeypatch.setattr(context, "_tree", lambda root, skip: tree(root, skip) | {"new.py": tmp_path / "model.py"})
    assert len({*tags, tag()}) == 6
    with tarfile.open(fileobj=io.BytesIO(BuildContext.of(resolve_launch([package])).tar())) as archive:
        names = archive.getnames()
    assert "code/runner/demo/speech/metadata.csv" in names and "packages/0/model.py" in names
    assert not any(name.endswith((".env", ".pyc")) for name in names)


def test_resume_keeps_the_runs_image_unless_upgraded(store, toy):
    run, image = train(store, toy, stop_after=2), {"name": "runner:old", "id": "sha256:1", "digest": None}
    run.latest().write("attempt", run.latest().record | {"image": image})
    resume(run, stop_after=4)

    def kept(*settings, upgrade=False):
        return plan_resume(run, amend(run.latest().spec, ["launch.on=compose", *settings]), upgrade=upgrade).kept_image

    assert kept() == Image(**image)
    assert kept(upgrade=True) is kept("launch.image=mine") is None
    with pytest.raises(UserError, match="--upgrade"):
        kept("launch.base_image=other")


def test_an_evicted_or_queued_job_says_so():
    job = {"metadata": {"name": "j"}, "status": {"conditions": [{"type": "Suspended", "status": "True"}]}}
    assert diagnose(job, [], str).alive and "queue" in diagnose(job, [], str).reason
    metadata = {"name": "p", "creationTimestamp": "", "annotations": {"batch.kubernetes.io/job-completion-index": "1"}}
    evicted = {
        "phase": "Failed",
        "conditions": [{"type": "DisruptionTarget", "status": "True", "message": "preempted"}],
    }
    state = diagnose({**job, "status": {}}, [{"metadata": metadata, "status": evicted}], str)
    assert state.alive and state.reason == "Node 1 was evicted: preempted."
