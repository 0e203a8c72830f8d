"""`check --cuda` on whole programs, with their child processes."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.cuda


@pytest.fixture
def command(tmp_path):
    """Runs `python -m torchferry` on a program, outside the check that this test run is under."""

    def run(source, *arguments):
        (tmp_path / "program.py").write_text("import os, sys, torch\n" + textwrap.dedent(source))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFERRY_")}
        paths = environment["PYTHONPATH"].split(os.pathsep)[1:]
        environment.update(PYTHONPATH=os.pathsep.join(map(os.path.abspath, paths)), GLOO_SOCKET_IFNAME="lo")
        line = [sys.executable, "-m", "torchferry", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)

    return run


def test_races_in_children_are_reported_and_traced(command, tmp_path):
    source = """
        def work():
            torch.ones(4, device="cuda").to("cpu", non_blocking=True).sum()

        def vanish():
            torch.ones(1, device="cuda")
            os.kill(os.getpid(), 9)

        if __name__ == "__main__":
            for method, target in (("spawn", work), ("fork", work), ("fork", vanish)):
                torch.multiprocessing.get_context(method).Process(target=target).start()
    """
    result = command(source, "trace", "--cuda", "program.py")
    assert result.returncode == 1
    for part in ("2 child processes", "was killed", "1 transfer race found", "2 times", "program.py:4 in work"):
        assert part in result.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "download"}) == 2


def test_torchrun_gets_gloo_for_nccl(command):
    source = """
        import copy
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", rank))
        torch.manual_seed(0)
        reference, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)), torch.randn(8, 3)
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).cuda()
        wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
        wrapped(x.chunk(2)[rank].cuda()).sin().mean().backward()
        reference(x).sin().mean().backward()
        found, wanted = ([*(p.grad for p in one.parameters()), *one.buffers()] for one in (model, reference))
        torch.testing.assert_close(found, wanted, check_device=False)
        torch.distributed.destroy_process_group()
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    result = command(source, "check", "--cuda", "-m", "torch.distributed.run", *launcher, "program.py")
    assert result.returncode == 0, result.stderr
    for part in ("uses gloo in its place", "2 child processes", "No transfer races found"):
        assert part in result.stderr


def test_a_wait_during_capture_is_refused(command):
    source = """
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        x = torch.ones(4, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.nonzero()
    """
    result = command(source, "check", "--cuda", "program.py")
    assert result.returncode == 1
    assert "not permitted when stream is capturing" in result.stderr and "No transfer races" not in result.stderr


def test_without_the_option_nothing_of_it_is_loaded(command):
    source = """
        assert "libferry_cuda" not in open("/proc/self/maps").read()
        torch.ones(1, device="sim")
    """
    result = command(source, "check", "program.py")
    assert result.returncode == 0, result.stderr
