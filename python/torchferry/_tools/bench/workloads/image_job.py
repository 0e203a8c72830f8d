"""The workload of an image job's input: JPEG files in, normalised batches on the device out."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.contest import Contender, Contest, Request, require
from torchferry._tools.bench.workloads.loaders import DISTINCT_BATCHES, jpeg, pixels_of, taking

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _normalised(pixels: torch.Tensor, mean: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor:
    return pixels.float().sub_(mean).div_(deviation)


class _Files(Dataset[Any]):
    def __init__(self, paths: list[Path], constants: list[torch.Tensor] | None = None) -> None:
        self.paths, self.constants = paths, constants

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = pixels_of(self.paths[index].read_bytes())
        return _normalised(pixels, *self.constants) if self.constants else pixels, index


def contests(request: Request) -> Iterator[Contest]:
    require("PIL", "pillow")
    device, size = request.machine.device, 2 if request.quick else 64
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 1))
    constants = [torch.tensor(values).view(3, 1, 1) * 255 for values in (MEAN, DEVIATION)]
    on_device, by_hand = ferry.to(constants, device), peers.movers(device, device)["by hand"]
    count = DISTINCT_BATCHES * (1 if request.quick else 2 * workers)

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.jpg") for index in range(DISTINCT_BATCHES * size)]
        for index, path in enumerate(paths):
            path.write_bytes(jpeg(index)[0])

        def loader(constants: list[torch.Tensor] | None = None, **options: Any) -> DataLoader[Any]:
            endless = itertools.cycle(range(len(paths)))
            return DataLoader(_Files(paths, constants), size, sampler=endless, num_workers=workers, **options)

        ours = ((_normalised(pixels, *on_device), labels) for pixels, labels in ferry.prefetch(loader(), device))
        contenders: list[Contender] = [
            taking("torchferry", ours, count),
            taking("float32, by hand", map(by_hand, loader(constants, pin_memory=True)), count),
        ]
        if peers.installed("timm"):
            timm = require("timm.data.loader")
            theirs = timm.PrefetchLoader(
                loader(collate_fn=timm.fast_collate, pin_memory=True), MEAN, DEVIATION, device=device
            )
            contenders.append(taking("timm", theirs, count))
        last = torch.utils.data.default_collate(
            [_Files(paths, constants)[index] for index in range(len(paths))[-size:]]
        )
        description = f"in elapsed time per batch of {size} JPEG files, num_workers={workers}"
        yield Contest(
            request.workload,
            "up",
            description,
            last[0].nbytes,
            contenders,
            lambda: last,
            tolerance=1e-5,
            measures_the_host=True,
        )
