"""Import, contexts, fork, Ctrl-C, exit and size, each in a process of its own."""

import signal
import subprocess
import sys

import pytest
from helpers import run_script

pytestmark = pytest.mark.subprocess


def assert_prints(finished, expected):
    assert (finished.returncode, finished.stdout.split()) == (0, expected), finished.stderr


def test_importing_starts_nothing_and_another_torch_is_refused():
    script = """if True:
        import os, sys, torch
        threads, version = len(os.listdir("/proc/self/task")), torch.__version__
        torch.__version__ = "2.99.0"
        try:
            import torchferry
        except ImportError as error:
            print("--force-reinstall" in str(error) and "2.99.0" in str(error), "torchferry._C" in sys.modules)
        torch.__version__ = version
        import torchferry
        print(len(os.listdir("/proc/self/task")) - threads, torch.cuda.is_initialized(), hasattr(torch, "sim"))
        print(any(name in sys.modules for name in ("accelerate", "lightning", "transformers", "safetensors")))
        try:
            torchferry.to(torch.ones(1), "sim:0")
        except RuntimeError as error:
            print("sim.enable()" in str(error))
    """
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert_prints(finished, ["True", "False", "0", "False", "False", "False", "True"])


def test_training_creates_a_context_on_its_device_alone():
    finished = run_script("""
        weight = torch.ones(4, device="sim:2", requires_grad=True)
        source = ({"x": torch.rand(4).pin_memory(), "image": torch.rand(400_000)} for _ in range(5))
        with ferry.Sink(lambda prediction: None) as sink:
            for batch in ferry.prefetch(source, "sim:2", thread=True):
                prediction = weight * batch["x"] + batch["image"].mean()
                prediction.sum().backward()
                sink.put([prediction.detach(), batch["image"]])
        print(*ferry.sim.contexts(), torch.sim.current_device())
    """)
    assert_prints(finished, ["2", "0"])


def test_a_forked_child_gets_errors_and_the_parent_carries_on():
    finished = run_script("""
        import atexit, gc, itertools
        from torchferry.sim._testing import busy
        x = torch.ones(4).to("sim:1")
        batches = iter(ferry.prefetch(itertools.repeat(torch.ones(4)), "sim:1", thread=True))
        sink = ferry.Sink(lambda tensor: print("written", flush=True))
        with busy("sim:1", may_wait=True):
            transfer = ferry.to_async(x, "cpu")
            sink.put(x)
            if os.fork() == 0:
                for use in (
                    lambda: ferry.to(torch.ones(1), "sim:1"),
                    lambda: ferry.to(x, "cpu"),
                    lambda: ferry.set_staging_limit(1 << 20),
                    lambda: next(batches),
                    lambda: sink.put(1),
                    sink.close,
                    transfer.result,
                ):
                    try:
                        use()
                    except RuntimeError as error:
                        print("fork" in str(error), flush=True)
                print(len(list(ferry.prefetch([torch.ones(1)] * 3, "cpu", thread=True))), flush=True)
                del batches, sink, transfer, use
                gc.collect()
                atexit._run_exitfuncs()
                os._exit(0)
            status = os.wait()[1]
        sink.close()
        print(status, transfer.result().sum().item(), next(batches).sum().item())
    """)
    words = finished.stdout.split()
    assert (finished.returncode, words.count("written")) == (0, 1), finished.stderr
    assert [word for word in words if word != "written"] == ["True"] * 7 + ["3", "0", "4.0", "4.0"]


def test_exit_writes_what_was_accepted_and_leaves_no_thread_hanging():
    finished = run_script("""
        import atexit, itertools, queue
        atexit.register(lambda: sink.put(x, "late"))

        def write(tensor, name):
            time.sleep(0.05)
            print(name, flush=True) if name != "bad" else 1 / 0

        def feed():
            endless_sink = ferry.Sink(time.sleep)
            while True:
                endless_sink.put(0.01)

        x = torch.ones(400_000).to("sim:1")
        endless = iter(ferry.prefetch(itertools.repeat(torch.ones(400_000)), "sim:1", thread=True))
        stuck = iter(ferry.prefetch(iter(queue.Queue().get, None), "sim:1", thread=True))
        listed = iter(ferry.prefetch([torch.ones(4_000_000)] * 9, "sim:1"))
        next(listed)
        threading.Thread(target=feed, daemon=True).start()
        transfers = [ferry.to_async(x, "cpu") for _ in range(5)]
        sink = ferry.Sink(write)
        for name in ("a", "bad", "b"):
            sink.put(x, name)
    """)
    assert_prints(finished, ["a", "b", "late"])
    assert "ZeroDivisionError" in finished.stderr


def test_a_multiprocessing_child_writes_what_was_accepted():
    finished = run_script("""
        import multiprocessing

        def child():
            global sink
            sink = ferry.Sink(lambda name: (time.sleep(0.2), print(name, flush=True)))
            sink.put("child")

        ferry.Sink(print).close()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    """)
    assert_prints(finished, ["child"])


@pytest.mark.parametrize("first_use", ["ferry.Sink(print).close()", ""])
def test_a_multiprocessing_child_writes_what_a_thread_puts_after_its_target(first_use):
    finished = run_script(f"""
        import multiprocessing

        def late():
            global sink
            threading.main_thread().join()
            sink = ferry.Sink(lambda name: (time.sleep(0.2), print(name, flush=True)))
            sink.put("late")

        {first_use}
        process = multiprocessing.get_context("fork").Process(target=lambda: threading.Thread(target=late).start())
        process.start()
        process.join()
    """)
    assert_prints(finished, ["late"])


def test_a_sink_that_is_first_used_in_an_exit_handler_writes():
    finished = run_script("""
        import atexit
        atexit.register(lambda: ferry.Sink(lambda name: (time.sleep(0.2), print(name))).put("late"))
    """)
    assert_prints(finished, ["late"])


def test_ctrl_c_ends_an_exit_that_waits_for_a_stuck_write():
    finished = run_script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def nag(_):
            while threading.main_thread().is_alive() and not threading._SHUTTING_DOWN:
                time.sleep(0.01)
            while True:
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)

        sink = ferry.Sink(nag)
        sink.put(None)
    """)
    assert "KeyboardInterrupt" in finished.stderr and "Fatal" not in finished.stderr


def test_ctrl_c_interrupts_each_wait_and_loses_nothing():
    finished = run_script("""
        import signal
        from torchferry.sim._testing import busy
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(wait):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                wait()
            except KeyboardInterrupt:
                print("interrupted", flush=True)

        x, gate = torch.ones(4).to("sim:1"), threading.Event()
        with busy("sim:1"):
            transfer = ferry.to_async(x, "cpu")
            interrupted(transfer.result)
        print(transfer.result().sum().item(), flush=True)
        batches = iter(ferry.prefetch(iter(gate.wait, None), "sim:1", thread=True))
        interrupted(lambda: next(batches))
        sink = ferry.Sink(lambda name: (gate.wait(), print(name, flush=True)), depth=1)
        sink.put("accepted")
        interrupted(lambda: sink.put("refused"))
        interrupted(sink.flush)
        gate.set()
        raise KeyboardInterrupt
    """)
    assert finished.stdout.split() == ["interrupted", "4.0", *["interrupted"] * 3, "accepted"], finished.stderr
    assert finished.returncode == -signal.SIGINT


def test_huge_inputs_fit_under_a_memory_cap():
    finished = run_script("""
        import functools, resource

        def allow(mebibytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))

        torch.set_num_threads(1)
        ferry.to(ferry.to(torch.ones(1), "sim:0"), "cpu")
        allow(64)
        tower = functools.reduce(lambda below, _: [below, below], range(150), [torch.ones(1)])
        moved = ferry.to(tower, "sim:0")
        print(moved[0] is moved[1] and moved[0] is not tower[0])

        allow(2048)
        leaves = torch.arange(1_000_000).unbind()
        back = ferry.to(ferry.to(leaves, "sim:0", packed=True), "cpu")
        print(all(back[index].item() == index for index in range(0, len(leaves), 9973)))
        del leaves, back

        size = (2 << 30) + 4099
        allow(3 * (size >> 20) + 512)
        huge = torch.zeros(size, dtype=torch.uint8)
        huge[::1_000_003] = 7
        huge[-1] = 9
        print(torch.equal(ferry.to(ferry.to(huge, "sim:0"), "cpu"), huge), ferry.stats().staging_bytes <= 128 << 20)
    """)
    assert_prints(finished, ["True"] * 4)
