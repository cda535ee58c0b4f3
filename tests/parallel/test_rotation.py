"""The choice of the slow test cases that CI runs at each commit."""

import math
import subprocess

import pytest
from rotation import commit_number, rotate


@pytest.mark.parametrize("count", [1, 3, 4, 5])
def test_consecutive_commits_reach_every_case_in_as_few_commits_as_possible(count):
    for size in range(count, 40):
        cases = list(range(size))
        for first in range(size):
            chosen = [rotate(cases, count, first + later) for later in range(math.ceil(size / count))]
            assert all(len(set(each)) == count for each in chosen)
            assert set().union(*chosen) == set(cases)


def test_the_commit_number_counts_commits_and_has_fallbacks(tmp_path, monkeypatch):
    def git(*arguments):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", "-C", checkout, *settings, *arguments], text=True)

    monkeypatch.delenv("TEST_ROTATION", raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    (checkout := tmp_path / "checkout").mkdir()
    assert commit_number(checkout) == 0

    git("init", "--quiet")
    for number in (1, 2):
        git("commit", "--quiet", "--allow-empty", "--message", "empty")
        assert commit_number(checkout) == number
    git("clone", "--quiet", "--depth=1", checkout.as_uri(), tmp_path / "shallow")
    assert commit_number(tmp_path / "shallow") == int(git("rev-parse", "HEAD")[:8], 16)

    monkeypatch.setenv("PATH", "")
    assert commit_number(checkout) == 0
    monkeypatch.setenv("TEST_ROTATION", "7")
    assert commit_number(checkout) == 7
