"""Credentials in URLs and in `launch.env` reach the workers, but never the run store or a report."""

import base64
import os
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import cli, cli_with_workers, files_in, log_of, output_of, results, resume, train

SECRET = "s3cr3tV4lue"


def files_containing(secret, *places):
    return [path for place in places for path, contents in files_in(place).items() if secret.encode() in contents]


@pytest.fixture
def server(toy):
    """Serve the toy manifest's folder over HTTP, with basic authentication that takes the secret as the user name."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            user = base64.b64decode(self.headers.get("Authorization", " ").partition(" ")[2]).decode()
            if user == f"{SECRET}:":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=toy.parent)) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def forget_credentials():
    for name in [name for name in os.environ if name.startswith("RUNNER_SECRET_")]:
        del os.environ[name]


def test_a_urls_credential_is_used_and_never_stored_or_printed(store, toy, server, tmp_path):
    unbroken = train(store, toy)
    toy.write_text(toy.read_text().replace('"numbers"', f'"http://{SECRET}@{server}/numbers/metadata.csv"'))
    run = train(store, toy, stop_after=4)
    forget_credentials()
    said = [
        cli_with_workers("resume", run.id),
        cli("check", toy, "--json"),
        cli("launch", toy, "--dry-run"),
        cli("status", run.id, "--json"),
        cli("ls", "--metric", "loss"),
        cli("report", run.id, unbroken.id, "--out", tmp_path / "shared/r.html"),
    ]
    assert [result.code for result in said] == [0] * 6 and SECRET not in str(said)
    assert results(run) == results(unbroken) and not files_containing(SECRET, store.folder, tmp_path / "shared")


def test_without_the_manifest_a_resume_says_how_to_give_the_credential(store, toy, server, monkeypatch):
    url = f"http://{SECRET}@{server}/numbers/metadata.csv"
    run = train(store, toy, f"data.uri={url}", stop_after=2)
    forget_credentials()
    refused = cli("resume", run.id)
    assert refused.code == 2 and "--set" in refused.err
    resume(run, f"data.uri={url}", stop_after=4)
    forget_credentials()
    monkeypatch.setenv(re.findall(r"export the credential as (\w+)", refused.err)[0], SECRET)
    assert resume(run).status()["step"] == 10 and not files_containing(SECRET, store.folder)


def test_a_wrong_credential_is_not_printed_either(store, toy, server):
    result = cli("launch", toy, "--set", f"data.uri=http://wr0ngT0ken@{server}/numbers/metadata.csv")
    assert "401" in result.err and "wr0ngT0ken" not in result.err + result.out


@pytest.mark.parametrize("name", ["PGPASSWORD", "GITHUB_PAT", "AZURE_STORAGE_KEY"])
def test_a_secret_variable_still_reaches_the_workers_and_is_not_stored(store, toy, name):
    toy.write_text(f'{toy.read_text()}\n[launch.env]\n{name} = "{SECRET}"\n')
    run = train(store, toy, f"objective.say={name}", stop_after=1)
    assert cli_with_workers("resume", run.id).code == 0
    assert log_of(run).count("said [secret]") == 40 and not files_containing(SECRET, store.folder)
    toy.unlink()
    assert name in cli("resume", run.id, "--step", 4).err


def test_a_token_in_a_query_is_not_stored(store, toy):
    url = f"https://example.org/x?v=1&token={SECRET}"
    sets = (f"launch.env.ENDPOINT={url}", f'launch.packages=["extra @ {url}"]', "objective.say=ENDPOINT")
    run = train(store, toy, *sets)
    assert "said https://example.org/x?v=1&token=" in log_of(run) and not files_containing(SECRET, store.folder)


def test_a_report_shows_no_value_of_launch_env(store, toy, tmp_path):
    runs = [train(store, toy, "train.steps=1", f"launch.env.HARMLESS={SECRET}{n}").id for n in range(2)]
    cli("report", *runs, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "HARMLESS" in page and SECRET not in page + output_of("ls", "--metric", "loss")


def test_a_run_whose_secrets_an_earlier_release_stored_resumes_and_reports_without_them(store, toy, server, tmp_path):
    run = train(store, toy, stop_after=4)
    record = (file := run.latest().folder / "attempt.json").read_json()
    record["spec"]["manifest"]["launch"]["env"] = {"PGPASSWORD": SECRET}
    record["spec"]["manifest"]["data"]["uri"] = f"http://{SECRET}@{server}/numbers/metadata.csv"
    file.write_json(record)
    assert cli("report", run.id, "--out", tmp_path / "shared/r.html").code == 0
    for step in (6, 10):
        resume(run, "objective.say=PGPASSWORD", stop_after=step if step < 10 else None)
        forget_credentials()
    assert files_containing(SECRET, run.folder, tmp_path / "shared") == ["attempts/1/attempt.json"]
