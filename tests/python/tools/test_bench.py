import argparse
import json
from dataclasses import replace

import pytest
import torch

import torchferry as ferry
from torchferry._tools.bench import command, peers, table, verdict
from torchferry._tools.bench.contest import Contender, Contest, Target, placed, require
from torchferry._tools.bench.machine import Machine, open_machine
from torchferry._tools.bench.measure import hold


def bench(*arguments):
    parser = argparse.ArgumentParser()
    command.add_bench_arguments(parser)
    options = parser.parse_args(["--quick", *arguments])
    return options.run(options)


@pytest.fixture(autouse=True)
def _keep_the_current_device():
    with torch.sim.device(0):
        yield


@pytest.fixture
def no_peers(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda peer: None)


def report_of(capsys):
    return json.loads(capsys.readouterr().out)


def held(contenders, expected, **settings):
    contest = Contest("test", "up", "", 0, contenders, lambda: [expected], **settings)
    return hold(contest, open_machine("sim"), seconds=0, fewest_rounds=2)


@pytest.mark.parametrize("workload", list(command.BY_DEFAULT))
def test_every_default_workload_runs_and_is_checked(workload, no_peers, capsys):
    assert bench(workload, "--json", "--device=sim:1") == 0
    report = report_of(capsys)
    assert (report["machine"]["kind"], report["machine"]["device"]) == ("simulated", "sim:1")
    assert report["results"]
    for result in report["results"]:
        rows = {row["name"]: row for row in result["rows"]}
        assert rows["torchferry"]["values"] == rows["by hand"]["values"] == "right"
        assert rows["torchferry"]["returned"]["median"] <= rows["torchferry"]["arrived"]["median"]
        assert rows["one pinned copy"]["calls"]["copies"] == 1
    assert "SIMULATED" in table.heading(report)


def assert_all_right(report):
    assert report["results"] and not report["problems"]
    for result in report["results"]:
        assert "torchferry" in {row["name"] for row in result["rows"]}
        assert {row["values"] for row in result["rows"] if row["role"] != "limit"} == {"right"}


# The rehearsal of the GPU check runs those that need transformers.
@pytest.mark.parametrize(
    "workload", sorted(set(command.ON_REQUEST) - {"checker", "resnet", "generate", "experts", "lora"})
)
def test_every_workload_on_request_runs_and_is_checked(workload, no_peers, capsys):
    assert bench(workload, "--json") == 0
    assert_all_right(report_of(capsys))


@pytest.mark.parametrize("workload", ["training", "activations"])
def test_a_workload_with_another_set_up_for_a_gpu_runs_that_too(workload, no_peers, monkeypatch, capsys):
    monkeypatch.setattr(command, "open_machine", lambda _: Machine(torch.device("sim:0"), "as if real"))
    assert bench(workload, "--json") == 0
    assert_all_right(report := report_of(capsys))
    assert all("tokens" in result["case"] for result in report["results"])


@pytest.mark.subprocess
def test_the_checker_is_timed_on_a_script(no_peers, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)  # which saves the slowest of three processes
    script, runs = tmp_path / "program.py", tmp_path / "runs"
    script.write_text(f"import torch\ntorch.ones(1, device='sim').neg()\nprint('ran', file=open({str(runs)!r}, 'a'))")
    assert bench("checker", "--json", f"--script={script}") == 0
    (result,) = report_of(capsys)["results"]
    assert [row["name"] for row in result["rows"] if row["arrived"]] == ["plain sim", "check"]
    assert len(runs.read_text().split()) == 2 * (1 + result["rounds"])


def test_an_installed_peer_takes_part(capsys):
    pytest.importorskip("accelerate")
    assert bench("tokens", "--json") == 0
    report = report_of(capsys)
    assert {"accelerate", "DDP"} <= set(report["peers"])
    for result in report["results"]:
        assert set(report["peers"]) <= {row["name"] for row in result["rows"] if row["values"] == "right"}


def test_the_table_needs_no_peer(no_peers, capsys):
    assert bench("tokens") == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("SIMULATED", "tokens, up", "tokens, down", "by hand", "one pinned copy"))
    assert "accelerate" not in printed


def test_a_wrong_result_of_torchferry_fails_the_run(no_peers, monkeypatch, capsys):
    monkeypatch.setattr(ferry, "to", lambda batch, device, **options: torch.zeros(64, device=device))
    assert bench("one") == 1
    assert "wrong" in capsys.readouterr().out


@pytest.mark.ferry_races
def test_unsafe_and_broken_peers_are_left_out_of_the_comparison():
    machine, values = open_machine("sim"), torch.rand(1000)
    resident = values.to(machine.device)

    def slow():
        machine.compute(10)
        return resident.cpu()

    contenders = [
        Contender("safe", "peer", slow),
        Contender("unsafe", "peer", lambda: resident.to("cpu", non_blocking=True)),
        Contender("broken", "peer", lambda: resident.no_such_method()),
    ]
    result = hold(Contest("test", "down", "", 4000, contenders, lambda: [values]), machine, seconds=0, fewest_rounds=2)
    verdicts = [(row["values"], row["speedup"]) for row in result["rows"]]
    assert verdicts == [("right", 1), ("wrong", None), ("failed", None)]
    assert "no_such_method" in table.section(result, machine.kind)


def test_a_run_in_which_every_peer_fails_is_no_pass(no_peers, monkeypatch, capsys):
    monkeypatch.setattr(peers, "movers", lambda *devices: {"broken": lambda batch: batch.no_such_method()})
    assert bench("one") == 1
    assert "one, up: every peer failed" in capsys.readouterr().err


def test_a_workload_that_fails_costs_no_other_figure(no_peers, monkeypatch, tmp_path):
    path, saved = tmp_path / "figures.json", []

    def fail_after_one(request):
        yield next(command.BY_DEFAULT["one"](replace(request, workload="one")))
        saved.extend(json.loads(path.read_text())["results"])
        raise MemoryError("too large")

    monkeypatch.setitem(command.WORKLOADS, "images", fail_after_one)
    assert bench("images", "tokens", f"--save={path}") == 1
    report = json.loads(path.read_text())
    assert [result["workload"] for result in saved] == ["one"]
    assert [result["workload"] for result in report["results"]] == ["one", "tokens", "tokens"]
    assert report["problems"] == ["images failed: MemoryError: too large"]


def test_a_missing_library_fails_only_a_workload_that_was_named(no_peers, monkeypatch, capsys):
    monkeypatch.setitem(command.WORKLOADS, "one", lambda request: require("no_such_library"))
    monkeypatch.setattr(command, "BY_DEFAULT", {"one": None})
    assert (bench(), bench("one")) == (0, 1)
    assert capsys.readouterr().err.count("needs no_such_library") == 2


def test_a_computed_result_may_be_off_by_rounding_and_no_more():
    values = torch.rand(100)
    contenders = [Contender(str(by), "peer", lambda by=by: (values * by).to("sim")) for by in (1.001, 1.1, torch.nan)]
    assert [row["values"] for row in held(contenders, values, tolerance=0.02)["rows"]] == ["right", "wrong", "wrong"]


def test_targets_of_time_and_memory_are_judged():
    machine, values = open_machine("sim"), torch.rand(1)

    def taking(share):
        kept = torch.empty(share << 20, dtype=torch.uint8, device="sim")
        return lambda: (machine.compute(100 * share), torch.empty_like(kept), values.to("sim"))[-1]

    contenders = [
        placed("ours", "torchferry", machine, lambda: taking(2)),
        placed("theirs", "peer", machine, lambda: taking(1)),
        placed("broken", "peer", machine, lambda: taking(None)),
    ]
    result = held(contenders, values, measures_memory=True)
    assert [row["peak_bytes"] and row["peak_bytes"] >> 20 for row in result["rows"]] == [4, 2, None]
    for of in ("time", "memory"):
        assert not list(verdict.misses(result, (Target("ours", 2.1, ("theirs",), of),)))
        missed = verdict.misses(result, (Target("ours", 1.9, ("theirs",), of), Target("ours", 9, ("broken",), of)))
        assert list(missed) == [
            f"ours took 2.00 times the {of} of theirs, above 1.9",
            f"the {of} of ours could not be compared with that of broken",
        ]


def test_a_file_that_cannot_be_saved_is_refused_at_the_start(tmp_path, capsys):
    assert (bench(f"--save={tmp_path}"), bench(f"--save={tmp_path / 'missing' / 'figures.json'}")) == (2, 2)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("device", "cause"), [("cpu", "not an accelerator"), ("sim:99", "the last one is"), ("gpu", "not a device")]
)
def test_a_bad_device_is_explained(device, cause, capsys):
    assert bench(f"--device={device}") == 2
    assert cause in capsys.readouterr().err


def test_an_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        bench("pictures")
    assert "images-pinned" in capsys.readouterr().err
