"""What the Compose launcher reports when single docker commands fail. Docker itself is replaced."""

import json

import pytest

from runner.errors import UserError
from runner.launch import compose, image
from runner.launch.config import Compose
from runner.launch.context import BuildContext
from runner.launch.docker import DockerError, Unreachable
from runner.plugin.config.launch import Launch

HANDLE = {"id": "job", "engine": "here"}
EXITED = {
    "Id": "1",
    "Config": {"Labels": {"com.docker.compose.service": "node0"}},
    "State": {"Status": "exited", "OOMKilled": False, "ExitCode": 3, "Error": ""},
}


def inspect_with_failing(command, monkeypatch):
    def docker(name, *_, **__):
        if name == command:
            raise DockerError(f"docker {name} failed: no")
        return {"info": '{"ID": "here"}', "inspect": json.dumps([EXITED])}.get(name, "1")

    monkeypatch.setattr(compose, "docker", docker)
    return Compose().build().inspect(HANDLE)


def test_an_exit_is_reported_although_its_log_cannot_be_read(monkeypatch):
    assert inspect_with_failing("logs", monkeypatch).reason == "The container node0 ended with code 3."


def test_an_inspection_that_keeps_failing_is_given_up(monkeypatch):
    with pytest.raises(Unreachable, match="docker inspect failed"):
        inspect_with_failing("inspect", monkeypatch)


def test_a_broken_link_in_a_package_is_named(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "data").symlink_to("gone")
    with pytest.raises(UserError, match="data is a broken link"):
        BuildContext.of(Launch(packages=[str(tmp_path)]))


def test_a_build_names_the_linked_folder_that_it_leaves_out(tmp_path, monkeypatch, capsys):
    (package := tmp_path / "package").mkdir()
    (package / "pyproject.toml").touch()
    (package / "data").symlink_to(tmp_path)
    monkeypatch.setattr(image, "docker", lambda *_, **__: "")
    image._build(launch := Launch(packages=[str(package)]), "runner:test")
    assert f"{package / 'data'} is a link to a folder" in capsys.readouterr().err
    assert [name for name in BuildContext.of(launch).files if "packages/0/" in name] == ["packages/0/pyproject.toml"]
