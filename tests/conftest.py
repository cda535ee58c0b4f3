import os
import shutil
import sys
from pathlib import Path

import hypothesis
import pytest

SUPPORT = Path(__file__).parent / "support"
IMPORT_PATHS = [str(SUPPORT / "plugins"), str(SUPPORT)]
sys.path[:0] = IMPORT_PATHS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*IMPORT_PATHS, os.environ.get("PYTHONPATH"))))
os.environ.update(AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1", WANDB_MODE="offline")
os.environ.update(WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("RUNNER_RUNS", None)

pytest.register_assert_rewrite("adapter_files", "comfyui", "helpers", "ranks", "recorded")

from helpers import ROOT, SPAWNED, TOY, unavailable, write_numbers  # noqa: E402

from benchmarks.s3_server import minio  # noqa: E402
from runner.runs.store import Store  # noqa: E402
from runner.storage import Location  # noqa: E402

# Property tests get the same examples on every run, and no time limit for one example.
hypothesis.settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that the parallel workers end together.
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(autouse=True)
def seed_torch():
    """Make a test's random tensors independent of the tests that ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def kill_spawned_commands():
    """Keep a failed test from leaving a run that trains on."""
    yield
    while SPAWNED:
        SPAWNED.pop().kill()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_RUNS", str(tmp_path / "runs"))
    return Store()


@pytest.fixture
def cache(tmp_path_factory):
    return Location.of(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def toy(tmp_path):
    """The manifest of a run of the toy recipe."""
    write_numbers(tmp_path)
    (tmp_path / "toy.toml").write_text(TOY)
    return tmp_path / "toy.toml"


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        unavailable(f"the recorded digits, photographs and videos are not at {folder}")
    return folder


@pytest.fixture(scope="session")
def real_speech(real_data):
    return real_data / "speech"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """An empty bucket on a MinIO server, whose address is in the environment until the module's tests end."""
    if not shutil.which("minio"):
        unavailable("there is no minio on the PATH")
    with minio(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket
