"""`profile` finds what bounds a loop whose bound is known, and changes nothing in it."""

import json
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import torchferry as ferry
from torchferry._tools.profile.report import describe, make_report
from torchferry._tools.profile.session import Session
from torchferry.sim._testing import busy

DEVICE = "sim:0"
STEPS = 8
LONG = 10_000  # modelled milliseconds, which no delay of a busy host comes near


@pytest.fixture(autouse=True)
def _simulator():
    ferry.sim.enable()
    yield
    ferry.sim.configure(bandwidth=16e9)


def profile_of(loop):
    session = Session()
    try:
        loop()
    finally:
        found = session.close(may_wait=True)
    return make_report(found)


def loop_over(batches, compute=0.0):
    for batch in batches:
        batch = batch.to(DEVICE)
        ferry.sim.work(compute)
        batch.sum().item()


def test_a_loop_that_computes_is_told_that_nothing_would_help():
    report = profile_of(lambda: loop_over(DataLoader(torch.rand(STEPS, 4)), LONG))
    assert report["bound_by"] == "compute"
    assert report["seconds"]["compute"] == pytest.approx(LONG / 1e3, rel=0.01)
    assert report["advice"]["line"] is None
    assert "would not help" in describe(report) and "SIMULATED" in describe(report)


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: ferry.prefetch(loader, DEVICE)])
def test_images_on_a_slow_link_should_cross_as_uint8(wrap):
    ferry.sim.configure(bandwidth=1e3)
    report = profile_of(lambda: loop_over(wrap(DataLoader(torch.rand(STEPS, 3, 32, 32)))))
    assert report["bound_by"] == "copies"
    assert report["bytes"] == pytest.approx(4 * 3 * 32 * 32, rel=0.01)
    assert "uint8" in report["advice"]["text"]


def test_the_time_in_a_dataset_is_loading():
    def slowly(samples):
        time.sleep(0.03)
        return samples[0]

    report = profile_of(lambda: loop_over(DataLoader(torch.rand(STEPS, 4), collate_fn=slowly)))
    assert report["seconds"]["loading"] >= 0.03


@pytest.mark.parametrize("next_operator", [lambda x: x.to(DEVICE), lambda x: x])
def test_the_time_before_a_copy_or_a_wait_is_the_hosts(next_operator):
    result = torch.ones(1, device=DEVICE)

    def loop():
        for _ in range(STEPS):
            time.sleep(0.03)
            next_operator(torch.ones(4))
            result.item()

    assert profile_of(loop)["seconds"]["host"] >= 0.03


@pytest.mark.parametrize("long_step", range(40, 50))
def test_a_rare_long_step_counts_once_whether_it_is_observed_or_not(long_step):
    def loop():
        for step, batch in enumerate(DataLoader(torch.rand(100, 4))):
            loop_over([batch], 1000 * LONG if step == long_step else LONG)

    assert profile_of(loop)["seconds"]["compute"] == pytest.approx(11 * LONG / 1e3, rel=0.05)


@pytest.mark.parametrize("accumulated", [4, 8, 32])
def test_batches_may_be_taken_several_at_a_time(accumulated):
    def loop():
        for step, batch in enumerate(DataLoader(torch.rand(320, 4))):
            loop_over([batch] * accumulated * (step % accumulated == 2), LONG)

    report = profile_of(loop)
    assert report["seconds"]["compute"] == pytest.approx(LONG / 1e3, rel=0.15)
    assert report["bytes"] == pytest.approx(16, rel=0.15)


def test_the_time_between_epochs_counts_but_not_that_before_a_new_loop():
    loader = DataLoader(torch.rand(10, 4))

    def loop():
        for _ in range(10):
            loop_over(loader)
            ferry.sim.work(10 * LONG)
        ferry.sim.work(1000 * LONG)
        for batch in loader:
            batch.to(DEVICE).sum().item()

    assert profile_of(loop)["seconds"]["compute"] == pytest.approx(0.85 * LONG / 1e3, rel=0.05)


@pytest.mark.parametrize("uses_loader_first", [False, True])
def test_a_short_use_of_a_loader_does_not_hide_a_long_loop_without_one(uses_loader_first):
    optimizer = torch.optim.SGD([torch.ones(1, device=DEVICE, requires_grad=True)])

    def loop():
        loop_over(DataLoader(range(4 * uses_loader_first)))
        for _ in range(300):
            loop_over([torch.ones(1)], LONG)
            optimizer.step()
        loop_over(DataLoader(range(4 * (not uses_loader_first))))

    report = profile_of(loop)
    assert report["step"] == "step of the optimizer"
    assert report["seconds"]["compute"] == pytest.approx(LONG / 1e3, rel=0.1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_reads_each_result_needs_a_worker_to_hide_its_copies(workers):
    ferry.sim.configure(bandwidth=1.6)
    advice = profile_of(lambda: loop_over(DataLoader(torch.ones(STEPS, 2).long(), num_workers=workers), LONG))["advice"]
    assert "prefetch" in advice["line"] and ("num_workers=1" in advice["line"]) == (workers == 0)


@pytest.mark.parametrize("inner", [lambda: range(32), lambda: DataLoader(range(2))])
def test_a_batch_may_take_many_updates_or_a_loader_of_its_own(inner):
    optimizer = torch.optim.SGD([torch.ones(1, device=DEVICE, requires_grad=True)])

    def loop():
        for batch in DataLoader(torch.rand(60, 4)):
            for _ in inner():
                optimizer.step()
            loop_over([batch], LONG)

    report = profile_of(loop)
    assert report["seconds"]["compute"] * report["steps"] == pytest.approx(60 * LONG / 1e3, rel=0.1)


def test_downloads_are_sent_to_a_sink():
    result = torch.ones(1000, device=DEVICE)
    ferry.sim.configure(bandwidth=400)

    def loop():
        for _ in DataLoader(range(STEPS)):
            ferry.sim.work(LONG)
            result.cpu()

    assert "Sink" in profile_of(loop)["advice"]["line"]


def test_workers_that_start_in_each_epoch_should_persist():
    loader = DataLoader(range(3), num_workers=1, worker_init_fn=lambda _: time.sleep(0.2))
    advice = profile_of(lambda: [loop_over(loader) for _ in range(4)])["advice"]
    assert advice["line"] == "DataLoader(..., persistent_workers=True)"


def test_a_stream_must_be_sharded_before_it_gets_workers():
    class Stream(IterableDataset):
        def __iter__(self):
            for index in range(STEPS):
                time.sleep(0.03)
                yield index

    advice = profile_of(lambda: loop_over(DataLoader(Stream())))["advice"]
    assert "get_worker_info" in advice["text"] and "sharded" in advice["line"]


def test_each_loader_counts_by_its_share_of_the_steps():
    def slowly(samples):
        time.sleep(0.1)
        return samples[0]

    def loop():
        loop_over(DataLoader(torch.rand(200, 4)))
        for batch in DataLoader(torch.rand(10, 4), collate_fn=slowly):
            loop_over([batch], LONG)

    session = Session()
    loop()
    found = session.close(may_wait=True)
    assert make_report(found)["seconds"]["compute"] == pytest.approx(LONG / 1e3 * 10 / 210, rel=0.5)
    assert found.loader.batches == 10 and found.loader.line.function == "loop"


def test_an_error_that_is_raised_while_a_wait_is_noted_reaches_the_program(monkeypatch):
    def interrupted():
        raise SystemExit(7)

    def loop():
        x = torch.ones(1, device=DEVICE)
        monkeypatch.setattr("torchferry._tools.profile.session._callers", interrupted)
        x.item()
        for _ in range(1000):
            time.sleep(0)

    with pytest.raises(SystemExit):
        profile_of(loop)


def wait_for_a_download(tensor):
    with busy(DEVICE), pytest.raises(TimeoutError):
        ferry.to_async(tensor, "cpu").result(timeout=0.001)


@pytest.mark.parametrize("download", [lambda tensor: ferry.to(tensor, "cpu"), wait_for_a_download])
def test_a_download_by_the_engine_is_a_wait_too(download):
    result = torch.ones(4, device=DEVICE)

    def loop():
        for _ in DataLoader(range(STEPS)):
            download(result + 1)

    (wait,) = profile_of(loop)["waits"]
    assert "test_profile.py" in wait["line"]
    assert wait["count"] == 1


def test_a_wait_has_the_users_line_and_the_librarys():
    weight = torch.ones(4, device=DEVICE, requires_grad=True)

    def loop():
        for _ in DataLoader(range(STEPS)):
            torch.nn.utils.clip_grad_norm_([weight], 1, error_if_nonfinite=True)

    weight.sum().backward()
    (wait,) = profile_of(loop)["waits"]
    assert "test_profile.py" in wait["line"] and "clip_grad.py" in wait["library_line"]
    assert wait["count"] == 1


@pytest.mark.parametrize(("bandwidth", "compute", "bound"), [(1e6, 0, "link"), (16e9, LONG, "compute")])
def test_an_offloaded_model_gets_its_bytes_and_its_bound(bandwidth, compute, bound):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(8)))
    model[0].register_forward_hook(lambda *_: ferry.sim.work(compute))
    ferry.offload(model, DEVICE, budget=2 * 64 * 64 * 4)
    ferry.sim.configure(bandwidth=bandwidth)
    offload = profile_of(lambda: [model(torch.ones(64)).sum().item() for _ in range(STEPS)])["offload"]
    ferry.restore(model)
    assert (offload["bytes"], offload["bound_by"]) == (pytest.approx(8 * 64 * 64 * 4, rel=0.01), bound)


def test_it_draws_no_random_number_and_adds_no_wait():
    def run(results):
        torch.manual_seed(0)
        before = ferry.stats().host_waits
        batches = [batch + 1 for batch in ferry.prefetch(DataLoader(torch.rand(40, 2), shuffle=True), DEVICE)]
        results += [ferry.stats().host_waits - before, torch.cat(batches).tolist(), torch.rand(1).item()]

    plain, profiled = [], []
    run(plain)
    assert profile_of(lambda: run(profiled))["steps"] == 40
    assert profiled == plain


def test_copy_wait_includes_the_time_that_the_device_waits():
    ferry.sim.configure(bandwidth=4e3)
    batches = ferry.prefetch([torch.rand(10_000)] * STEPS, DEVICE)
    loop_over(batches)
    assert batches.stats().copy_wait == pytest.approx(10 * STEPS, rel=0.2)
    assert not batches.stats().hand_off


@pytest.mark.subprocess
@pytest.mark.parametrize(("steps", "ending", "status"), [(0, "", 1), (6, "raise KeyboardInterrupt", 130)])
def test_a_program_that_ends_early_gets_what_was_measured(tmp_path, steps, ending, status):
    loop = f"for batch in torch.utils.data.DataLoader(range({steps})): batch.to('sim').item()"
    (tmp_path / "run.py").write_text(f"import torch, torchferry\ntorchferry.sim.enable()\n{loop}\n{ending}")
    command = [sys.executable, "-m", "torchferry", "profile", "--json", "report.json", "run.py"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == status
    assert ("Bound by" if steps else "nothing was measured") in finished.stderr
    assert (json.loads((tmp_path / "report.json").read_text())["bound_by"] is None) == (steps == 0)


@pytest.mark.subprocess
def test_a_script_is_the_main_module_until_the_process_ends(tmp_path):
    (tmp_path / "run.py").write_text(
        "import atexit, pickle\nclass Own: ...\n"
        "atexit.register(lambda: print(__file__, type(pickle.loads(pickle.dumps(Own()))) is Own))"
    )
    command = [sys.executable, "-m", "torchferry", "profile", "run.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == f"{tmp_path}/run.py True\n"


RANKS = """
import sys, torch, torchferry

def train(rank, store):
    torchferry.sim.enable()
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for batch in torch.utils.data.DataLoader(range(6 + rank)):
        batch.to("sim").item()
    torch.distributed.barrier()  # or the other rank may still be connecting
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
"""


@pytest.mark.subprocess
def test_ranks_that_the_program_starts_report_for_themselves(tmp_path):
    (tmp_path / "run.py").write_text(RANKS)
    command = [sys.executable, "-m", "torchferry", "profile", "--json", "report.json", "run.py", tmp_path / "store"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("Bound by") == 2 and "nothing was measured" not in finished.stderr
    reports = [json.loads((tmp_path / name).read_text()) for name in ("report.json", "report.json.1")]
    assert [(report["rank"], report["steps"]) for report in reports] == [("0", 6), ("1", 7)]


def test_the_operators_of_another_thread_are_not_the_loops():
    def loop():
        for batch in DataLoader(torch.rand(STEPS, 4)):
            batch.to(DEVICE, non_blocking=True)
            other = threading.Thread(target=lambda: torch.ones(1000).to(DEVICE).sum().item())
            other.start()
            other.join()

    report = profile_of(loop)
    assert report["bytes"] == 16 and not report["waits"]


def test_a_device_that_is_only_named_is_not_profiled():
    def loop():
        for batch in DataLoader(torch.rand(STEPS, 4)):
            with pytest.raises(RuntimeError):
                torch.empty(1, device="sim:15")
            batch.to(DEVICE).sum().item()

    assert profile_of(loop)["device"] == DEVICE
