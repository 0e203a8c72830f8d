"""Runs the Python blocks of each page, top to bottom, as one script."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.subprocess


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


RACY_PAGE = ROOT / "docs" / "checker.md"
PAGES = [page for page in sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {RACY_PAGE}) if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(f"import multiprocessing\nmultiprocessing.set_start_method('fork')\n{script_of(page)}")
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr


def test_the_racy_example_gets_the_report_that_its_page_shows(tmp_path):
    (tmp_path / "race.py").write_text(script_of(RACY_PAGE))
    command, shown = re.search(r"^\$ python (.*?)\n\.\.\.\n(.*?)^```", RACY_PAGE.read_text(), re.M | re.S).groups()
    finished = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 1
    assert shown in finished.stderr


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_tutorials_change_keeps_the_result_and_removes_the_waits(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    old, new = re.search(r"^```diff\n-(.*)\n\+(.*)\n```", page, re.M).groups()
    slow = (ROOT / "examples" / "scenes.py").read_text()
    assert old in slow

    def profile(source):
        (tmp_path / "scenes.py").write_text(source)
        command = [sys.executable, "-m", "torchferry", "profile", "--json", "report.json", "scenes.py"]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        return printed, json.loads((tmp_path / "report.json").read_text())

    (loss, before), (same_loss, after) = profile(slow), profile(slow.replace(old, new))
    assert loss == same_loss
    assert ([wait["count"] for wait in before["waits"]], after["waits"]) == ([96], [])


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (.*)", (ROOT / "docs" / "reference.md").read_text(), re.M))
    modules = map(
        importlib.import_module, ["torchferry", *(f"torchferry.{one}" for one in ("compat", "lightning", "sim"))]
    )
    assert listed == {f"{one.__name__}.{name}" for one in modules for name in one.__all__ if name != "__version__"}
