"""Judges the steps of the GPU check, and keeps their outcomes and figures in a folder from which it can go on."""

import collections
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from xml.etree import ElementTree

PASSED, FAILED, UNFINISHED = "passed", "FAILED", "not finished"
MOST_SKIPPED = 0.1  # of a step's tests, however good the reasons


@dataclass
class Outcome:
    verdict: str = UNFINISHED
    seconds: float = 0
    source: str = ""
    """A digest of the code that ran."""
    note: str = ""


def judge_tests(junit: Path, excuses: set[str]) -> tuple[bool, str]:
    """Whether a run of pytest that has succeeded also showed enough, and a note on what it skipped."""
    cases = list(ElementTree.parse(junit).iter("testcase"))
    skips = collections.Counter(skip.get("message", "") for case in cases for skip in case.iter("skipped"))
    notes = [f"{len(cases) - skips.total()} tests ran", *(f"{count} skipped: {why}" for why, count in skips.items())]
    if not cases or not skips.keys() <= excuses or skips.total() > MOST_SKIPPED * len(cases):
        return False, "; ".join([*notes, "too much is left unshown"])
    return True, "; ".join(notes)


def judge_figures(figures: Path) -> tuple[bool, str]:
    """Whether a run of `bench` has no problem, and a note on those and on the peers that dropped out."""
    report = json.loads(figures.read_text())
    dropped = dict.fromkeys(
        f"{row['name']} dropped out of {result['workload']}"
        for result in report["results"]
        for row in result["rows"]
        if row["role"] == "peer" and row["values"] in ("wrong", "failed")
    )
    notes = [f"{len(report['results'])} results", *report["problems"], *dropped]
    return bool(report["results"]) and not report["problems"], "; ".join(notes)


def judge_profile(profile: Path) -> tuple[bool, str]:
    """Whether a run of `profile` has measured steps, and a note with its times."""
    seconds = json.loads(profile.read_text() or "{}").get("seconds", {})
    note = ", ".join(f"{name} {1e3 * value:.2f} ms" for name, value in seconds.items())
    return bool(seconds), note or "it measured nothing"


class Record:
    def __init__(self, folder: Path, title: str, steps: list[str], *, resume: bool) -> None:
        self.folder, self.title = folder, title
        self.outcomes = {step: Outcome() for step in steps}
        self._saved = folder / "outcomes.json"
        folder.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(self._saved.read_text()) if resume and self._saved.exists() else {}
        for step in steps:
            if earlier.get("title") == title and step in earlier["outcomes"]:  # a rehearsal's never count for a GPU
                self.outcomes[step] = Outcome(**earlier["outcomes"][step])
            else:
                self.forget(step)

    def file(self, step: str, suffix: str) -> Path:
        return self.folder / (re.sub(r"\W+", "-", step.lower()) + suffix)

    def forget(self, step: str) -> None:
        self.outcomes[step] = Outcome()
        for suffix in (".log", ".json", ".xml"):
            self.file(step, suffix).unlink(missing_ok=True)

    def output(self, step: str) -> str:
        log = self.file(step, ".log")
        return log.read_text(errors="replace").rstrip() if log.exists() else ""

    def verdict(self) -> str:
        verdicts = {outcome.verdict for outcome in self.outcomes.values()}
        return FAILED if FAILED in verdicts else UNFINISHED if UNFINISHED in verdicts else PASSED

    def summary(self) -> str:
        lines = [
            f"# {self.title}: {self.verdict()}",
            "",
            "| Step | Outcome | Seconds | Source | Note |",
            "|---" * 5 + "|",
        ]
        for step, outcome in self.outcomes.items():
            lines.append(f"| {step} | {outcome.verdict} | {outcome.seconds:.0f} | {outcome.source} | {outcome.note} |")
        return "\n".join(lines)

    def write(self, report: Path, figures: Path) -> None:
        """Writes all that is known so far, also of a step that is still running."""
        outcomes = {step: asdict(outcome) for step, outcome in self.outcomes.items()}
        self._saved.write_text(json.dumps({"title": self.title, "outcomes": outcomes}))
        parts = [self.summary()]
        parts += [f"## {step}\n\n```\n{output}\n```" for step in self.outcomes if (output := self.output(step))]
        files = [self.file(step, ".json") for step in self.outcomes]
        if runs := [json.loads(file.read_text()) for file in files if file.exists()]:
            joined = {key: [each for run in runs for each in run[key]] for key in ("results", "problems")}
            figures.write_text(json.dumps(runs[0] | joined))
            parts.append(f"## Figures as JSON\n\n```json\n{figures.read_text()}\n```")
        else:
            figures.unlink(missing_ok=True)
        report.write_text("\n\n".join(parts) + "\n")
