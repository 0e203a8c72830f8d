"""The workload of a loop whose steps take about 20 ms, with and without `profile`."""

import time
import timeit
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, TensorDataset

from torchferry._tools.bench.contest import Contender, Contest, Request, Target, result_of
from torchferry._tools.profile.session import Session

STEP_SECONDS, OPERATORS = 0.02, 1000


def contests(request: Request) -> Iterator[Contest]:
    device, steps = request.machine.device, 5 if request.quick else 100
    loader = DataLoader(TensorDataset(torch.rand(steps, 64)))

    def step(batch: torch.Tensor, pause: float) -> torch.Tensor:
        x = batch.to(device)
        for _ in range(OPERATORS // 2):
            x = x.flatten() + 1
        x[0].cpu()
        time.sleep(pause)
        return x

    with request.machine.timing():
        busy = min(timeit.repeat(lambda: step(torch.rand(1, 64), 0), number=1, repeat=3))
    pause = max(STEP_SECONDS - busy, 0)

    def plain() -> list[torch.Tensor]:
        return [step(batch, pause) for (batch,) in loader]

    def profiled() -> list[torch.Tensor]:
        session = Session()
        try:
            return plain()
        finally:
            session.close(may_wait=True)

    contenders = [Contender("plain", "limit", plain, steps), Contender("torchferry", "torchferry", profiled, steps)]
    yield Contest(
        request.workload,
        "up",
        f"per step of {OPERATORS:,} operators and a pause, over {steps} steps",
        0,
        contenders,
        result_of(contenders[0]),
        targets=(Target("torchferry", 1.05, ("plain",)),),
        measures_the_host=True,
        has_long_runs=True,
    )
