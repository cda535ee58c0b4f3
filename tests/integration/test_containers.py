"""Builds the real image, and runs it under Compose and Kubernetes. `.ci/run` sets up the base image and the cluster.

Run these in one process: they share the Docker engine, the cluster and the machine's cores. Timings are in
benchmarks/containers.py.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import (
    ROOT,
    RUNNER,
    SHORT,
    STAGE1,
    STAGE2,
    cli,
    column,
    few_clips,
    finish,
    log_of,
    options,
    reaches,
    results,
    shell,
    spawn,
    status_of,
    trains_after_resumes,
    unavailable,
    until,
)
from script_jobs import AWKWARD, EXAMPLES, seen, write_probe

from runner.runs.store import Store

pytestmark = pytest.mark.containers

STAGES = ("train.steps=6", "train.global_batch=4", "train.micro_batch=2", "log.every=1", "sample.count=2")


@pytest.fixture(scope="module")
def image_settings():
    if not shutil.which("docker") or subprocess.run(["docker", "compose", "ls"], capture_output=True).returncode:
        unavailable("there is no Docker engine with the compose plugin")
    # By default this builds on the CUDA image, as a user would.
    settings = json.loads(os.environ.get("TEST_IMAGE_SETTINGS", "[]"))
    shell(*RUNNER, "image", *options("--set", settings))
    return settings


class Cluster:
    """A namespace at the "restricted" Pod Security level. runner gets only the permissions of k8s/rbac.yaml."""

    def __init__(self, image_settings, folder):
        self.admin, self.namespace = os.environ["KUBECONFIG"], f"test-{secrets.token_hex(3)}"
        self.image_settings, self.registry = image_settings, f"launch.registry={os.environ['TEST_CLUSTER_REGISTRY']}"
        self.settings = [*image_settings, self.registry]
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("apply", "-f", ROOT / "k8s/rbac.yaml")
        self.kubectl("create", "serviceaccount", "submitter")
        self.kubectl(
            "create", "rolebinding", "b", "--role=runner-submitter", f"--serviceaccount={self.namespace}:submitter"
        )
        config = yaml.safe_load(Path(self.admin).read_text())
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "submitter", "--duration=3h")}
        config["contexts"][0]["context"]["namespace"] = self.namespace
        self.submitter = folder / "kubeconfig"
        self.submitter.write_text(yaml.dump(config))
        self.store = Store(f"s3://{self.namespace}/runs")
        self.store.folder.fs.mkdir(self.namespace)

    def kubectl(self, *arguments, **keywords):
        kubectl = os.environ["TEST_CLUSTER_KUBECTL"]
        return shell(kubectl, "--kubeconfig", self.admin, "--namespace", self.namespace, *arguments, **keywords)

    def arguments(self, run_id, *settings, manifest=STAGE2, on="kubernetes"):
        place = ["--runs", self.store.folder, "--run-id", run_id, "--on", on]
        return [
            "launch",
            manifest,
            *place,
            *options("--set-all", STAGES),
            *options("--set", [*self.settings, *settings]),
        ]

    def detach(self, run_id, *settings, **keywords):
        result = cli(*self.arguments(run_id, *settings, **keywords), "--detach")
        assert (result.code, result.out) == (0, f"{run_id}\n"), result.err
        return self.store.run(run_id)

    def objects(self, run, kinds):
        selector = f"app.kubernetes.io/instance={run.latest().record['job']['id']}"
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-o", "json"))["items"]

    def running_pod(self, run, node):
        pods = [pod["metadata"] for pod in self.objects(run, "pods") if pod["status"]["phase"] == "Running"]
        (name,) = [p["name"] for p in pods if p["labels"]["batch.kubernetes.io/job-completion-index"] == str(node)]
        return name


@pytest.fixture(scope="module")
def cluster(image_settings, tmp_path_factory):
    if "TEST_CLUSTER_KUBECTL" not in os.environ:
        unavailable('there is no test cluster: eval "$(.ci/test-cluster up)" starts one')
    cluster = Cluster(image_settings, tmp_path_factory.mktemp("cluster"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(cluster.submitter))
        yield cluster
    cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


def test_compose_trains_both_stages_on_two_nodes(image_settings, store, tmp_path):
    data = few_clips(tmp_path / "my $HOME: data")
    settings = [
        *options("--set", [*image_settings, "parallel.nodes=2"]),
        *options("--set-all", [*STAGES, f"data.uri={data}"]),
    ]
    output = finish(spawn("launch", STAGE2, "--on", "compose", "--run-id", "r", *settings))
    run = store.run("r")
    assert "Building" not in output and "processes 2" in output and (run.samples / "step-00000006/1.wav").exists()
    assert status_of(run)["image"]["id"].startswith("sha256:")
    assert {file.stat().st_uid for file in Path(store.folder.uri).rglob("*")} == {os.getuid()}
    label = f"label=com.docker.compose.project={status_of(run)['job']['id']}"
    assert not shell("docker", "ps", "-aq", "--filter", label) and not shell(
        "docker", "network", "ls", "-q", "--filter", label
    )


def test_compose_restarts_a_script_on_both_nodes_and_waits_for_the_slower_one(image_settings, store, tmp_path):
    manifest = write_probe(tmp_path / "code", "wait/fail finish/slow")
    settings = options("--set", [*image_settings, "parallel.nodes=2"])
    output, run = finish(spawn("launch", manifest, "--on", "compose", "--run-id", "r", *settings)), store.run("r")
    assert "Building" not in output and "Rank 1 of the script ended with code 3" in output
    assert seen(run, 2, 1)["args"] == AWKWARD and (run.output / "saved-1-0").exists() and (run.output / "late").exists()


def test_compose_says_why_a_run_died(image_settings, store):
    def launch(run_id, *settings):
        arguments = options("--set", [*image_settings, *SHORT, *settings])
        return cli("launch", STAGE1, "--on", "compose", "--run-id", run_id, "--detach", *arguments)

    launch("small", "resources.memory=256Mi")
    result = cli("wait", "small")
    assert result.code == 1 and "ran out of memory" in result.err and "resources.memory" in result.err

    launch("killed", "train.steps=100000")
    until(lambda: status_of(store.run("killed"))["state"] == "running")
    shell("docker", "kill", f"{status_of(store.run('killed'))['job']['id']}-node0-1")
    result = cli("wait", "killed")
    assert result.code == 1 and "node0 ended with code 137" in result.err


def test_the_compose_file_runs_as_another_user_compiles_and_continues(image_settings, tmp_path):
    small = "[train]\nsteps = 2\ncompile = true\n[model]\nblocks = 1\n[sample]\ncount = 1\n"
    shutil.copy(STAGE1, tmp_path)
    (tmp_path / "mine.toml").write_text(f'extends = "tts_stage1.toml"\n{small}')
    tmp_path.chmod(0o777)
    image = shell(*RUNNER, "image", *options("--set", image_settings))
    variables = os.environ | {"RUNNER_IMAGE": image, "RUNNER_USER": "4242:4242", "RUNNER_MANIFEST": "mine.toml"}
    compose = ["docker", "compose", "-f", ROOT / "docker/compose.yaml", "--project-directory", tmp_path]
    try:
        shell(*compose, "up", "--exit-code-from", "train", env=variables)
        assert "compose has finished" in shell(*compose, "up", "--exit-code-from", "train", env=variables)
    finally:
        shell(*compose, "down", env=variables)
    assert Store(tmp_path / "runs").run("compose").status()["step"] == 2
    assert {file.stat().st_uid for file in (tmp_path / "runs").rglob("*")} == {4242}


TWO_PODS = ("parallel.nodes=2", "train.steps=90", "checkpoint.every=10")


@pytest.fixture(scope="module")
def unbroken(cluster):
    output = finish(spawn(*cluster.arguments("unbroken", *TWO_PODS)), timeout=1500)
    return cluster.store.run("unbroken"), output


def test_kubernetes_trains_both_stages_as_two_pods_and_stores_no_secret(cluster, unbroken):
    run, output = unbroken
    assert "Starting the earlier stage" in output and "processes 2" in output and "0.wav" in output
    until(lambda: cluster.objects(run, "jobs")[0]["status"].get("succeeded") == 2)
    pods = cluster.objects(run, "pods")
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {status_of(run)["image"]["digest"]}
    assert "@sha256:" in status_of(run)["image"]["digest"]

    password, files = os.environ["AWS_SECRET_ACCESS_KEY"], cluster.store.folder.fs
    stored = [files.cat_file(path) for path in files.find(cluster.store.folder.uri) if "safetensors" not in path]
    dry_run = cli(*cluster.arguments("other"), "--dry-run").out
    history = shell(
        "docker", "history", "--no-trunc", shell(*RUNNER, "image", *options("--set", cluster.image_settings))
    )
    assert "AWS_SECRET_ACCESS_KEY" in dry_run and password not in dry_run + output + json.dumps(pods) + history
    assert stored and not any(password.encode() in data for data in stored)


def test_deleting_either_pod_gracefully_or_by_force_changes_no_result(cluster, unbroken):
    run = cluster.detach("broken", *TWO_PODS)
    for number, (node, force) in enumerate(((1, False), (0, False), (1, True), (0, True))):
        trains_after_resumes(run, number, timeout=400)
        pod = cluster.running_pod(run, node)
        if force:
            # Even a forced deletion sends SIGTERM first. Suspend the workers so they cannot save, as on a dead node.
            freeze = "import psutil; [p.suspend() for p in psutil.Process(1).children(recursive=True)]"
            cluster.kubectl("exec", pod, "--", "python", "-c", freeze)
        cluster.kubectl("delete", "pod", pod, *(["--force", "--grace-period=0"] if force else []))
        step = run.status()["step"]
        assert step < 90 and status_of(run)["state"] in ("pending", "running")
        if not force:
            assert run.checkpoint().step == step == column(run, "step")[-1] and status_of(run)["restarts"] == 0
            assert not cluster.objects(run, "jobs")[0]["status"].get("failed")
    assert cli("wait", run.folder).code == 0, log_of(run)
    assert status_of(run)["restarts"] == 2 and results(run) == results(unbroken[0])


def test_a_trainer_script_resumes_from_its_checkpoint_after_its_pod_is_deleted(cluster, tmp_path):
    settings = [*cluster.settings, "script.options.max_steps=1000000", "script.options.logging_steps=1"]
    place = ["--runs", cluster.store.folder, "--run-id", "script", "--on", "kubernetes", "--detach"]
    assert cli("launch", EXAMPLES / "trainer/trainer.toml", *place, *options("--set", settings)).code == 0
    run = cluster.store.run("script")
    reaches(run, 1, timeout=400)
    cluster.kubectl("delete", "pod", cluster.running_pod(run, 0))
    step = run.attempts()[0].read("progress")["step"]

    reaches(run, step + 1, timeout=400)
    assert cli("stop", run.folder).code == 0 and f"Resuming from checkpoint-{step}." in log_of(run)
    found = status_of(run)
    assert (found["state"], found["attempt"], found["restarts"]) == ("stopped", 2, 0)
    assert column(run, "step") == list(range(1, found["step"] + 1))
    assert cli("download", run.folder, "--out", tmp_path).code == 0 and len(list(tmp_path.glob("checkpoint-*"))) == 2
    assert (tmp_path / f"checkpoint-{found['step']}/optimizer.pt").exists()


def test_one_run_moves_from_this_machine_to_kubernetes_to_compose(cluster, unbroken, monkeypatch):
    monkeypatch.setenv("RUNNER_RUNS", cluster.store.folder.uri)
    run = cluster.detach("traveler", "train.steps=90", on="local")
    reaches(run, 2)
    assert cli("stop", "traveler").code == 0

    assert cli("resume", "traveler", "--on", "kubernetes", "--detach").code == 0
    following = spawn("logs", "-f", "traveler")
    assert cli("resume", "traveler").code == 2
    reaches(run, run.status()["step"] + 2)
    assert cli("stop", "traveler").code == 0 and "Resuming from step" in finish(following)
    # After a stop the Job completes. It does not replace the pod, as it would after an eviction.
    until(lambda: cluster.objects(run, "jobs")[0]["status"].get("succeeded") == 1)
    assert run.checkpoint().step == run.status()["step"] < 90

    finish(spawn("resume", "traveler", "--on", "compose"))
    _, second, third = (attempt.record for attempt in run.attempts())
    assert second["image"]["digest"] == third["image"]["digest"] and third["job"]["on"] == "compose"
    assert second["job"]["id"] not in cluster.kubectl("get", "jobs", "-o", "name")
    assert column(run, "step") == list(range(1, 91))
    assert column(run, "loss")[:20] == pytest.approx(column(unbroken[0], "loss")[:20], rel=1e-4)


def test_an_unchanged_launch_reuses_its_image_and_says_why_it_waits(cluster, unbroken):
    output = finish(spawn(*cluster.arguments("waiting", "resources.gpus=1"), "--detach"))
    assert "Building" not in output and "Pushing" not in output

    run = cluster.store.run("waiting")
    until(lambda: re.search("Node 0 is unschedulable.*nvidia.com/gpu", status_of(run)["message"]))
    assert status_of(run)["state"] == "pending" and cli("rm", run.folder).code == 2
    assert cli("stop", run.folder).code == 0 and status_of(run)["state"] == "stopped"
    until(lambda: not cluster.objects(run, "jobs,pods,services,secrets"))


def test_kubernetes_says_why_a_run_is_pending_or_dead(cluster, unbroken):
    def says(run, state, words):
        until(lambda: (found := status_of(run))["state"] == state and words in found["message"])

    registry = os.environ["TEST_CLUSTER_REGISTRY"]
    no_image = cluster.detach("no-image", f"launch.image={registry}/nothing:1")
    privileged = cluster.detach("privileged", "launch.kubernetes.pod_patch.spec.hostNetwork=true")
    says(no_image, "pending", "cannot pull its image")
    says(privileged, "pending", "violates PodSecurity")
    assert cli("stop", no_image.folder).code == 0
    cluster.kubectl("delete", "job", status_of(privileged)["job"]["id"])

    # Each pod requests 60% of this machine's memory, so the second cannot be scheduled.
    memory = f"resources.memory={os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') * 6 // 10 >> 20}Mi"
    alone = cluster.detach("alone", "parallel.nodes=2", memory, "launch.join_minutes=0.2", manifest=STAGE1)
    says(alone, "failed", "never joined")
    says(cluster.detach("small", "resources.memory=256Mi", "launch.max_restarts=0"), "failed", "ran out of memory")

    wrong = cluster.detach("wrong", 'optimizer.groups.speaker.match=["nothing"]')
    assert cli("wait", wrong.folder).code == 2
    until(lambda: "PodFailurePolicy" in json.dumps(cluster.objects(wrong, "jobs")[0]["status"]))
    assert len(cluster.objects(wrong, "pods")) == 1
    name = status_of(wrong)["job"]["id"]
    assert cli("rm", wrong.folder).code == 0
    until(lambda: name not in cluster.kubectl("get", "jobs,pods,services,secrets", "-o", "name"))
    says(privileged, "lost", "Its Job was deleted")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("launch.kubernetes.namespace=kube-system", 'may not create jobs in the namespace "kube-system"'),
        ("launch.kubernetes.pod_patch.spec.nodeSelectr.a=b", 'unknown field "spec.template.spec.nodeSelectr"'),
    ],
)
def test_what_the_cluster_refuses_is_refused_before_any_build(cluster, setting, message):
    result = cli(*cluster.arguments("refused", setting, "launch.base_image=never-built"))
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1
    assert not cluster.store.run("refused").attempts()


def test_the_example_runs_under_plain_kubectl(cluster, unbroken):
    names = [name for name in os.environ if name.startswith("AWS_") and name != "AWS_CA_BUNDLE"]
    cluster.kubectl(
        "create", "secret", "generic", "runner-store", *(f"--from-literal={n}={os.environ[n]}" for n in names)
    )
    example = (ROOT / "k8s/example.yaml").read_text().replace("BUCKET", cluster.namespace)
    cluster.kubectl("apply", "-f", "-", input=example.replace("IMAGE", status_of(unbroken[0])["image"]["digest"]))
    cluster.kubectl("wait", "job/runner-example", "--for=condition=Complete", "--timeout=300s")
    found = status_of(cluster.store.run("example"))
    assert (found["state"], found["step"], found["choices"]["processes"]) == ("finished", 100, 2)


@pytest.fixture
def from_a_wheel(cluster, tmp_path):
    """Return subprocess keywords for an installed wheel, the image's flags, and a function that edits and rebuilds."""
    uv, site, example = Path(sys.executable).with_name("uv"), tmp_path / "site", ROOT / "examples/spiral"
    shell(uv, "build", "--wheel", "--out-dir", tmp_path / "dist", ROOT)
    shell(uv, "pip", "install", "--no-deps", "--target", site, *(tmp_path / "dist").glob("*.whl"), example)
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert shell(sys.executable, "-c", "import runner; print(runner.__file__)", **installed).startswith(str(site))

    settings = options("--set", [*cluster.image_settings, f'launch.packages=["{example}"]'])

    def change_and_build():
        with (site / "runner/train/loop.py").open("a") as source:
            source.write(f"print('changed {secrets.token_hex()}')\n")
        return shell(*RUNNER, "image", *settings, **installed)

    return installed, settings, change_and_build


def test_the_example_plugin_and_a_code_change_reach_the_cluster_from_a_wheel(cluster, from_a_wheel):
    (installed, settings, change_and_build), example = from_a_wheel, ROOT / "examples/spiral"
    before, after = change_and_build(), change_and_build()
    old, new = (json.loads(shell("docker", "inspect", image))[0]["RootFS"]["Layers"] for image in (before, after))
    assert old[:-1] == new[:-1] and old[-1] != new[-1]
    assert shell("docker", "run", "--rm", "--entrypoint", "id", after, "-u") == "10001"

    (points := cluster.store.folder.parent / "points/points.csv").write((example / "points.csv").read_bytes())
    place = ["--on", "kubernetes", "--runs", cluster.store.folder, "--run-id", "spiral"]
    settings += options("--set", [cluster.registry, f"data.uri={points}"])
    output = shell(*RUNNER, "launch", example / "spiral.toml", *place, *settings, **installed)
    assert "changed" in output and "spiral finished at step 300" in output
    assert (cluster.store.run("spiral").folder / "tensorboard").names()
