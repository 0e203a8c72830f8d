"""How `make gpu-check` judges and records its steps, with small programs in their place."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from torchferry._tools.bench.command import BY_DEFAULT, WORKLOADS

ROOT = Path(__file__).resolve().parents[3]
FIGURES = {"results": [{"workload": "lora", "rows": []}], "problems": []}


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


@pytest.fixture
def start(gpu_check, tmp_path):
    def start(*steps, title="Check", resume=False, seconds=100):
        record = gpu_check.Record(tmp_path / "steps", title, list(steps), resume=resume)
        return gpu_check.Check(record, tmp_path / "report.md", seconds)

    return start


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.mark.parametrize(
    ("ran", "skips", "passes"),
    [(20, [], True), (20, ["excused"] * 2, True), (20, ["excused"] * 3, False), (99, ["other"], False), (0, [], False)],
)
def test_only_a_few_skips_for_a_known_reason_pass(gpu_check, tmp_path, ran, skips, passes):
    cases = "<testcase/>" * ran + "".join(f'<testcase><skipped message="{why}"/></testcase>' for why in skips)
    (tmp_path / "tests.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    has_passed, note = gpu_check.judge_tests(tmp_path / "tests.xml", {"excused"})
    assert has_passed == passes
    assert all(f"{len(skips)} skipped: {why}" in note for why in skips)


@pytest.mark.parametrize(
    ("figures", "passes"),
    [(FIGURES, True), (FIGURES | {"problems": ["no peer"]}, False), (FIGURES | {"results": []}, False), (None, False)],
)
def test_a_step_that_succeeds_passes_only_with_its_figures(gpu_check, start, figures, passes):
    check = start("Bench")
    file = check.record.file("Bench", ".json")
    code = f"open({str(file)!r}, 'w').write({json.dumps(figures)!r})" if figures else ""
    assert check.run("Bench", python(code), lambda: gpu_check.judge_figures(file)) == passes


@pytest.mark.parametrize(("seconds", "limit", "verdict"), [(100, 1, "FAILED"), (1, 100, "not finished")])
def test_a_step_that_is_stopped_keeps_its_figures(start, tmp_path, seconds, limit, verdict):
    check = start("Bench", seconds=seconds)
    file = check.record.file("Bench", ".json")
    code = f"import time; print({json.dumps(FIGURES)!r}, file=open({str(file)!r}, 'w'), flush=True); time.sleep(100)"
    assert not check.run("Bench", python(code), limit=limit)
    assert (tmp_path / "report.md").read_text().startswith(f"# Check: {verdict}")
    assert json.loads((tmp_path / "bench.json").read_text()) == FIGURES


def test_a_resumed_check_takes_what_is_left_and_then_what_failed(gpu_check, start, monkeypatch):
    steps, taken = ["fails", "passes", "left"], []
    first = start(*steps)
    assert first.run("passes", python("")) and first.record.verdict() == "not finished"
    assert not first.run("fails", python("1 / 0")) and first.record.verdict() == "FAILED"

    monkeypatch.setattr(gpu_check, "take", lambda check, name, _: (taken.append(name), check.run(name, python(""))))
    second = start(*steps, resume=True)
    gpu_check.take_those_left(second, steps, gpu_check.GPU)
    assert (taken, second.record.verdict()) == (["left", "fails"], "passed")
    assert start(*steps, title="Another check", resume=True).record.verdict() == "not finished"


def test_the_steps_name_what_exists(gpu_check):
    """The rehearsal cannot take the steps under other allocators."""
    workloads = {name for step in gpu_check.STEPS.values() for name in getattr(step, "workloads", ())}
    assert set(BY_DEFAULT) <= workloads <= set(WORKLOADS)
    for argument in gpu_check.REUSING_MEMORY[:-2]:
        file, _, test = argument.partition("::")
        assert f"def {test}" in (ROOT / file).read_text()
