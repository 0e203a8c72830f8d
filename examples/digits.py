"""Trains a small detector on scikit-learn's digits twice, with plain `.to()` and with torchferry, and compares.

Each scene is a strip with one to three digits, so its boxes and labels are ragged. The network reads the digit in
each box. Batches come from a DataLoader's workers. It runs on the GPU if there is one, and else on the simulated
accelerator.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry

SIDE, SLOTS = 8, 4
Batch = dict[str, Any]


@dataclass(frozen=True)
class Target:
    boxes: torch.Tensor  # one row a digit: left, top, right, bottom
    labels: torch.Tensor
    name: str


def make_scenes() -> list[tuple[torch.Tensor, Target]]:
    digits, random = load_digits(), torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits.target), generator=random)
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]
    scenes: list[tuple[torch.Tensor, Target]] = []
    first = 0
    while first + 3 <= len(labels):
        count = int(torch.randint(1, 4, (), generator=random))
        lefts = torch.randperm(SLOTS, generator=random)[:count] * SIDE
        strip = torch.zeros(SIDE, SLOTS * SIDE)
        for left, image in zip(lefts, images[first : first + count], strict=True):
            strip[:, left : left + SIDE] = image
        boxes = torch.stack([lefts, lefts * 0, lefts + SIDE, lefts * 0 + SIDE], dim=1)
        scenes.append((strip, Target(boxes, labels[first : first + count], f"scene {len(scenes)}")))
        first += count
    return scenes


def collate(scenes: list[tuple[torch.Tensor, Target]]) -> Batch:
    return {"images": torch.stack([image for image, _ in scenes]), "targets": [target for _, target in scenes]}


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.classify = nn.Sequential(nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch: Batch) -> torch.Tensor:
        cells = batch["images"].unflatten(2, (SLOTS, SIDE)).transpose(1, 2).flatten(0, 1).flatten(1)
        rows = torch.cat([target.boxes[:, 0] // SIDE + SLOTS * index for index, target in enumerate(batch["targets"])])
        logits: torch.Tensor = self.classify(cells[rows])
        return logits


class Plain:
    """The usual loop of blocking copies. Each makes the host wait."""

    name = "plain .to()"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies = 0

    def move(self, tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        self.copies += 1
        return tensor.to(device)

    def upload(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        for batch in loader:
            targets = [
                Target(self.move(target.boxes, self.device), self.move(target.labels, self.device), target.name)
                for target in batch["targets"]
            ]
            yield {"images": self.move(batch["images"], self.device), "targets": targets}

    def download(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [self.move(tensor, "cpu") for tensor in tensors]

    @contextlib.contextmanager
    def writer(self, write: Callable[[list[torch.Tensor]], None]) -> Iterator[Callable[[list[torch.Tensor]], None]]:
        yield lambda tensors: write(self.download(tensors))

    def copies_and_waits(self) -> tuple[int, int]:
        return self.copies, self.copies


class Ferry:
    name = "torchferry"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        return ferry.prefetch(loader, self.device)

    def download(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return ferry.to(tensors, "cpu")

    @contextlib.contextmanager
    def writer(self, write: Callable[[list[torch.Tensor]], None]) -> Iterator[Callable[[list[torch.Tensor]], None]]:
        with ferry.Sink(write) as sink:
            yield sink.put

    def copies_and_waits(self) -> tuple[int, int]:
        return ferry.stats().copies, ferry.stats().host_waits


def run(mover: Plain | Ferry, train: list[Any], test: list[Any], epochs: int) -> torch.Tensor:
    """Train, and return the predicted digit for each box of `test`."""
    print(f"{mover.name} on {mover.device}")
    torch.manual_seed(0)
    model = Reader().to(mover.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scenes: Any = train
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(scenes, 32, True, collate_fn=collate, generator=order, num_workers=2, persistent_workers=True)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in mover.upload(loader):
            loss = nn.functional.cross_entropy(model(batch), torch.cat([target.labels for target in batch["targets"]]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"  epoch {epoch}/{epochs}: loss {torch.stack(mover.download(losses)).mean():.3f}", flush=True)

    predictions: list[torch.Tensor] = []
    scenes = test
    with torch.no_grad(), mover.writer(predictions.extend) as put:
        for batch in mover.upload(DataLoader(scenes, 32, collate_fn=collate, num_workers=2)):
            put(list(model(batch).argmax(1).split([len(target.labels) for target in batch["targets"]])))
    return torch.cat(predictions)


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        return torch.device("cuda")
    ferry.sim.enable()
    return torch.device("sim:1")


def warm_up(device: torch.device) -> None:
    """Take one step, so that the run that comes first does not pay for torch's start-up."""
    layer = nn.Linear(1, 1).to(device)
    layer(torch.ones(1, device=device)).backward()
    torch.optim.Adam(layer.parameters()).step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    epochs = parser.parse_args().epochs
    device, scenes = pick_device(), make_scenes()
    train, test = scenes[:700], scenes[700:]
    truth = torch.cat([target.labels for _, target in test])
    movers: list[Plain | Ferry] = [Plain(device), Ferry(device)]
    warm_up(device)
    predictions, seconds = [], []
    for mover in movers:
        start = time.perf_counter()
        predictions.append(run(mover, train, test, epochs))
        seconds.append(time.perf_counter() - start)

    print(f"\n{'':14}{'accuracy':>10}{'elapsed':>10}{'copies':>9}{'host waits':>12}")
    for mover, predicted, elapsed in zip(movers, predictions, seconds, strict=True):
        copies, waits = mover.copies_and_waits()
        print(f"{mover.name:14}{(predicted == truth).float().mean():10.1%}{elapsed:8.2f} s{copies:9}{waits:12}")
    if device.type == "sim":
        print("The elapsed time is this processor's, the simulator's own work included. It is not a GPU's.")
    same = torch.equal(*predictions)
    print(f"The predictions for {len(truth)} held-out digits {'are equal' if same else 'DIFFER'}.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
