"""The command line and the pytest plugin, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.subprocess

SCRIPT = """\
import sys, threading, torch
from torchferry import sim
sim.configure(bandwidth=1e6, latency=0, operator_cost=0)
x = torch.ones(250).pin_memory()
with torch.Stream("sim:1") as side:
    x = x.to("sim:1", non_blocking=True)
torch.sim.current_stream(1).wait_stream(side)
sim.work(2, 1)
y = x.to("cpu", non_blocking=True)
if sys.argv[1:] == ["--wait"]:
    torch.sim.synchronize(1)
threading.Timer(0.05, lambda: print(y.sum().item())).start()
"""

TESTS = """\
import sys, pytest

@pytest.fixture
def download():
    import torch
    return torch.ones(4, device="sim").to("cpu", non_blocking=True)

def test_off():
    assert not {"torch", "torchferry"} & set(sys.modules)

def test_racy(download):
    download.sum()

def test_clean(download):
    sys.modules["torch"].accelerator.synchronize()
    assert download.sum() == 4

@pytest.mark.ferry_races
def test_on_purpose(download):
    assert download.isnan().all()
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    paths = [str(Path(path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env.pop("PYTEST_ADDOPTS", None)
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )


def test_check_fails_a_racy_script(python):
    result = python("-m", "torchferry", "check", "script.py")
    assert (result.returncode, result.stdout) == (1, "nan\n")
    for part in ("early-read", "script.py:9 in <module>", "script.py:12 in <lambda>", "sim:0  script.py:4 "):
        assert part in result.stderr


def test_check_passes_its_twin(python):
    result = python("-m", "torchferry", "check", "script.py", "--wait")
    assert (result.returncode, result.stdout) == (0, "250.0\n")
    assert "Checked 2 copies and 1 kernel on sim.\n\nNo transfer races found" in result.stderr


@pytest.mark.parametrize(
    ("source", "status", "parts"),
    [
        ("import os\nos._exit(0)", 1, ["Nothing was checked", "check --cuda"]),
        ("torch.ones(1, device='sim')\nraise SystemExit(3)", 3, ["1 kernel", "failed with status 3"]),
        ("torch.ones(1, device='sim')\nraise RuntimeError('no CUDA')", 1, ["failed with status 1", "check --cuda"]),
    ],
)
def test_a_run_that_is_empty_or_fails_gets_no_all_clear(python, tmp_path, source, status, parts):
    (tmp_path / "program.py").write_text(f"import torch\n{source}")
    result = python("-m", "torchferry", "check", "-m", "program")
    assert result.returncode == status
    assert all(part in result.stderr for part in parts) and "No transfer races" not in result.stderr


def test_a_cpu_build_is_told_what_to_install(python):
    source = "import runpy, torch; torch.version.cuda = None; runpy.run_module('torchferry', run_name='__main__')"
    result = python("-c", source, "check", "--cuda", "script.py")
    assert result.returncode == 1
    assert "needs a CUDA build of torch" in result.stderr and "pip install" in result.stderr


def test_check_runs_pytest_and_spares_marked_tests(python, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    result = python("-m", "torchferry", "check", "-m", "pytest", "-p", "torchferry_pytest", "-k", "not off")
    assert result.returncode == 1 and "3 passed" in result.stdout
    assert "1 transfer race found" in result.stderr and "in test_racy" in result.stderr


def test_a_real_crash_is_still_one(python, tmp_path):
    (tmp_path / "crash.py").write_text("import ctypes, faulthandler\nfaulthandler.enable()\nctypes.string_at(8)")
    result = python("-m", "torchferry", "check", "crash.py")
    assert result.returncode == -signal.SIGSEGV
    assert 'crash.py", line 3' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [(["absent.py"], "file absent.py"), (["-m", "absent"], "module absent")]
)
def test_a_missing_program_is_named(python, arguments, message):
    result = python("-m", "torchferry", "trace", *arguments)
    assert result.returncode == 2
    assert f"there is no {message}" in result.stderr


def test_trace_writes_the_timeline(python, tmp_path):
    result = python("-m", "torchferry", "trace", "script.py", "--wait", "-o", "out.json")
    assert result.returncode == 0, result.stderr
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    bars = [(lanes[event["tid"]], event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    assert bars == [
        ("stream 1", "upload", 0, 1000),
        ("the default stream", "work", 1000, 2000),
        ("the default stream", "download", 3000, 1000),
        ("thread 0", "wait", 0, 4000),
    ]


def test_the_plugin_checks_only_when_asked(python, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = ("-m", "pytest", "-p", "torchferry_pytest", "--strict-markers", "-q")
    assert python(*command, "-k", "off").returncode == 0
    output = python(*command, "--ferry-check", "-k", "not off").stdout
    for part in ("1 failed, 2 passed", "FAILED test_it.py::test_racy", "test_it.py:6 in download", "test_it.py:12 in"):
        assert part in output
