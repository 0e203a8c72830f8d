import argparse
import json

import pytest
import torch

import torchferry as ferry
from torchferry._tools.bench import command, peers, table
from torchferry._tools.bench.contest import Contender, Contest, hold
from torchferry._tools.bench.machine import open_machine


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


@pytest.mark.parametrize("workload", list(command.WORKLOADS))
def test_every_workload_runs_and_is_checked(workload, no_peers, capsys):
    assert bench(workload, "--json", "--device=sim:1") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["machine"]["kind"], report["machine"]["device"]) == ("simulated", "sim:1")
    assert report["results"]
    for result in report["results"]:
        rows = {row["name"]: row for row in result["rows"]}
        assert rows["torchferry"]["values"] == rows["by hand"]["values"] == "right"
        assert rows["torchferry"]["returned"]["median"] <= rows["torchferry"]["arrived"]["median"]
        assert rows["one pinned copy"]["calls"]["copies"] == 1
    assert "SIMULATED" in table.table(report)


def test_an_installed_peer_takes_part(capsys):
    pytest.importorskip("accelerate")
    assert bench("tokens", "--json") == 0
    report = json.loads(capsys.readouterr().out)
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
