"""The workload of an epoch of ResNet-50 in mixed precision, on images that a loader's workers crop and scale."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import ends, leaves
from torchferry._tools.bench.contest import Contender, Contest, Request, require

DISTINCT_IMAGES = 509  # a prime, so that no two batches of an epoch are alike
MARGIN = 32
TOY = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


class _Images(Dataset[Any]):
    def __init__(self, count: int, side: int) -> None:
        self.count, self.side = count, side
        self.stored = torch.randint(256, (DISTINCT_IMAGES, 3, side + MARGIN, side + MARGIN), dtype=torch.uint8)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        crop = slice(index % MARGIN, index % MARGIN + self.side)
        return self.stored[index % DISTINCT_IMAGES, :, crop, crop] / 255, index % 1000


def _on_a_side_stream(loader: Iterable[Any], side: torch.Stream) -> Iterator[Any]:
    """The usual prefetcher by hand: it uploads the next pinned batch before it hands out the last."""
    main, upload = torch.accelerator.current_stream(), peers.movers(side.device, side.device)["by hand"]
    ready = None
    for batch in loader:
        main.wait_stream(side)
        with side:
            coming = upload(batch)
        for tensor in leaves(coming):
            tensor.record_stream(main)
        if ready is not None:
            yield ready
        ready = coming
    main.wait_stream(side)
    yield ready


def contests(request: Request) -> Iterator[Contest]:
    transformers, device, is_full = require("transformers"), request.machine.device, request.is_full_size
    steps, size, side = (40, 128, 224) if is_full else (3, 4, 32)
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 2)) if is_full else 1
    images = _Images(steps * size, side)
    config = transformers.ResNetConfig(num_labels=1000, **({} if is_full else TOY))
    model = transformers.ResNetForImageClassification(config).to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train(batches: Iterable[Any]) -> list[Any]:
        """Keeps the ends of each batch as its step saw them, which is what gets checked."""
        seen = []
        for pixels, labels in batches:
            seen.append(ends([pixels, labels]))
            with torch.autocast(device.type, torch.bfloat16):
                logits = model(pixels.contiguous(memory_format=torch.channels_last)).logits
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen

    def loader(pin_memory: bool = False) -> DataLoader[Any]:
        return DataLoader(images, size, num_workers=workers, persistent_workers=True, pin_memory=pin_memory)

    expected = [end for batch in DataLoader(images, size) for end in ends(batch)]
    by_hand = peers.movers(device, device)["by hand"]
    resident = by_hand(next(iter(DataLoader(images, size))))
    train([resident])  # loads the kernels
    ours, plain, pinning = ferry.prefetch(loader(), device), loader(), loader(pin_memory=True)
    stream = torch.Stream(device)
    contenders = [
        Contender("torchferry", "torchferry", lambda: train(ours)),
        Contender("by hand", "peer", lambda: train(map(by_hand, plain))),
        Contender("by hand, pinning", "peer", lambda: train(map(by_hand, pinning))),
        Contender("by hand, ahead", "peer", lambda: train(_on_a_side_stream(pinning, stream))),
        Contender("compute alone", "limit", lambda: train([resident] * steps)),
    ]
    name = "ResNet-50" if is_full else "a toy ResNet"
    description = f"an epoch of {name}: {steps} steps of {size} images, num_workers={workers}"
    nbytes = steps * sum(tensor.nbytes for tensor in resident)
    yield Contest(request.workload, "up", description, nbytes, contenders, lambda: expected, has_long_runs=True)
