"""Runs the Python blocks of each page, top to bottom, as one script."""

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
    script.write_text(script_of(page))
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
