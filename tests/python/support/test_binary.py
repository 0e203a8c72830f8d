"""Which binary serves which torch, and what a user is told when none does."""

import json
import shlex
import sys

import pytest

from torchferry._support import binary

BUILT = ["2.13.0+cu130", "2.14.0+cu130", "2.14.1+cpu", "2.15.0", "2.17.0.dev20270101+cu132"]


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [
        ("2.13.0+cu130", "2.13.0+cu130"),
        ("2.13.0+cpu", "2.13.0+cu130"),
        ("2.13.2+cu126", "2.13.0+cu130"),
        ("2.14.1+cpu", "2.14.1+cpu"),
        ("2.15.0", "2.15.0"),
        ("2.17.0.dev20270101+cu132", "2.17.0.dev20270101+cu132"),
        ("2.1.0+cpu", None),
        ("2.16.0+cu132", None),
        ("2.13.0", None),
        ("2.13.0+rocm7.1", None),
        ("2.13.0+xpu", None),
        ("2.13.0a0+git1234567", None),
        ("2.13.0.dev20260601+cu130", None),
        ("2.15.0+cpu", None),
        ("2.15.1", None),
        ("2.17.0.dev20270102+cu132", None),
    ],
)
def test_only_official_releases_of_a_minor_share_a_binary(installed, chosen):
    assert binary.choose(BUILT, installed) == chosen


PIP = [sys.executable, "-m", "pip"]
GIT = {"url": "file:///ferry", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("installer", "origin", "pip", "source"),
    [
        ("pip", {"url": "file:///my%20clone", "dir_info": {}}, PIP, "file:///my%20clone"),
        ("pip", GIT, PIP, "git+file:///ferry@abc"),
        ("pip", {"url": "file:///torchferry.whl", "archive_info": {}}, PIP, "."),
        ("pip", None, PIP, "."),
        ("uv", GIT, ["uv", "tool", "run", "pip", "--python", sys.executable], "git+file:///ferry@abc"),
    ],
)
def test_the_refusal_ends_with_the_command_that_builds(monkeypatch, tmp_path, installer, origin, pip, source):
    record = tmp_path / "torchferry-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torchferry\nVersion: 1\n")
    (record / "INSTALLER").write_text(f"{installer}\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"no binary for torch 2\.99\.0\+cpu, only for 2\.") as refusal:
        binary._load("2.99.0+cpu")
    explanation, command = str(refusal.value).splitlines()
    assert shlex.split(command) == [*pip, "install", "--force-reinstall", "--no-deps", "--no-cache-dir", source]
    assert ("in a clone" in explanation) == (source == ".")
