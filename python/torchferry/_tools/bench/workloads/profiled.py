"""The workload of a loop whose steps take about 20 ms, with and without `profile`."""

import time
import timeit
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, TensorDataset

from torchferry._tools.bench.contest import Contender, Contest, Request, Target
from torchferry._tools.profile.session import Session

STEP_SECONDS, OPERATORS = 0.02, 1000


def contests(request: Request) -> Iterator[Contest]:
    device, steps = request.machine.device, 5 if request.quick else 100
    loader = DataLoader(TensorDataset(torch.rand(steps, 64)))

    def step(batch: torch.Tensor, pause: float) -> None:
        x = batch.to(device)
        for _ in range(OPERATORS // 2):
            x = x.flatten() + 1
        x[0].cpu()
        time.sleep(pause)

    with request.machine.timing():
        busy = min(timeit.repeat(lambda: step(torch.rand(1, 64), 0), number=1, repeat=3))
    pause = max(STEP_SECONDS - busy, 0)

    def plain() -> None:
        for (batch,) in loader:
            step(batch, pause)

    def profiled() -> None:
        session = Session()
        try:
            plain()
        finally:
            session.close(may_wait=True)

    yield Contest(
        request.workload,
        "up",
        f"per step of {OPERATORS:,} operators and a pause, over {steps} steps",
        0,
        [Contender("plain", "limit", plain, steps), Contender("profiled", "torchferry", profiled, steps)],
        None,
        targets=(Target("profiled", 1.05, ("plain",)),),
        measures_the_host=True,
        has_long_runs=True,
    )
