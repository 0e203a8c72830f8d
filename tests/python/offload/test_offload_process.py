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
