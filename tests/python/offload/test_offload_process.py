import pytest
from helpers import DEVICE, run_script

pytestmark = pytest.mark.subprocess


def test_a_forked_child_gets_an_error_and_exit_meets_a_reader_at_work():
    finished = run_script(
        """
        import gc

        class Slow(dict):
            def __getitem__(self, name):
                time.sleep(0.01)
                return super().__getitem__(name)

        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))

        model = ferry.offload(build().to("meta"), sys.argv[1], budget=40_000, checkpoint=Slow(build().state_dict()))
        model(torch.ones(64))
        if (child := os.fork()) == 0:
            try:
                model(torch.ones(64))
            except RuntimeError as error:
                print(error, flush=True)
            del model
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        model(torch.ones(64))
        """,
        DEVICE,
    )
    assert finished.returncode == 0, finished.stderr
    assert "forked" in finished.stdout


def test_exit_waits_for_a_long_conversion_and_not_for_a_stuck_reader():
    script = """
        class Slow(dict):
            work = None

            def __getitem__(self, name):
                if self.work and name == "0.weight":
                    self.work()
                return super().__getitem__(name)

        def convert():
            end, matrix = time.monotonic() + 6.5, torch.ones(256, 256)
            while time.monotonic() < end:
                matrix @ matrix
            print("converted", flush=True)

        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))

        checkpoint = Slow(build().state_dict())
        model = ferry.offload(build().to("meta"), sys.argv[1], budget=40_000, checkpoint=checkpoint)
        work = convert if sys.argv[2] == "converts" else lambda: time.sleep(1000)
        model[1].register_forward_hook(lambda *_: setattr(checkpoint, "work", work))
        model(torch.ones(64))  # it ends by loading the first block for the next call
        """
    for reader, printed in [("converts", "converted\n"), ("is stuck", "")]:
        finished = run_script(script, DEVICE, reader)
        assert (finished.returncode, finished.stdout) == (0, printed), finished.stderr


def test_a_checkpoint_may_have_more_files_than_the_process_may_open_by_default(tmp_path):
    finished = run_script(
        """
        import json, resource

        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))

        reference, x = build(), torch.ones(8)
        files = {name: f"{name}.bin" for name in reference.state_dict()}
        for name, tensor in reference.state_dict().items():
            torch.save({name: tensor}, f"{sys.argv[2]}/{files[name]}")
        with open(f"{sys.argv[2]}/pytorch_model.bin.index.json", "w") as index:
            json.dump({"weight_map": files}, index)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        model = ferry.offload(build().to("meta"), sys.argv[1], budget=4096, checkpoint=sys.argv[2])
        torch.testing.assert_close(model(x).cpu(), reference(x))
        own_files = [open(os.devnull) for _ in range(32)]
        """,
        DEVICE,
        tmp_path,
    )
    assert finished.returncode == 0, finished.stderr
