"""The workloads in which batches come from a DataLoader's worker, and the loop computes nothing."""

import io
import itertools
import resource
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import detection_target, features, leaves, mapped
from torchferry._tools.bench.contest import Contender, Contest, Request, pinned_copy, require

# A loader repeats this many batches, so that a stale one has wrong values. Each run takes a multiple of it.
DISTINCT_BATCHES = 3


def _as_it_is(sample: Any) -> Any:
    return sample


def _cloned(sample: Any) -> Any:
    """Without stacking, a sample's own tensors cross. Torch would share them only once if they were the same."""
    return mapped(torch.clone, sample)


def jpeg(index: int) -> tuple[bytes, int]:
    """A generated 500 by 375 picture, with smooth regions and grain."""
    from PIL import Image

    smooth = torch.nn.functional.interpolate(torch.rand(1, 3, 24, 32), size=(375, 500), mode="bilinear")[0]
    pixels = (smooth * 215 + torch.rand(375, 500) * 40).byte().permute(1, 2, 0)
    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, "JPEG", quality=90)
    return file.getvalue(), index


def pixels_of(file: bytes) -> torch.Tensor:
    from PIL import Image

    picture = Image.open(io.BytesIO(file)).resize((224, 224), Image.Resampling.BILINEAR)
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(224, 224, 3)
    return pixels.permute(2, 0, 1).contiguous()


def _decoded(sample: tuple[bytes, int]) -> tuple[torch.Tensor, int]:
    return pixels_of(sample[0]) / 255, sample[1]


@dataclass(frozen=True)
class Workload:
    description: str
    make_sample: Callable[[int], Any]
    batch_size: int
    batches_per_run: tuple[int, int]
    """The peers' and torchferry's. Each is at least what its loader reads ahead, which the warm-up run takes."""
    load: Callable[[Any], Any] = _as_it_is
    collate_fn: Callable[[list[Any]], Any] = default_collate


def _tokens(index: int) -> dict[str, torch.Tensor]:
    return {name: torch.randint(30_000, (128,)) for name in ("input_ids", "attention_mask", "labels")}


LOADERS = {
    "loader-tokens": Workload("a token batch, 3 tensors", _tokens, 32, (60, 300)),
    "loader-detection": Workload("detection targets, 320 tensors", detection_target, 64, (3, 60), _cloned, list),
    "loader-features": Workload("1,000 features", lambda index: features(1000, 128), 2, (3, 60)),
    "loader-images": Workload("an image batch", lambda index: (torch.rand(3, 224, 224), index), 64, (6, 24)),
    "loader-jpeg": Workload("an image batch, decoded from JPEG", jpeg, 64, (3, 6), _decoded),
}


class _Samples(Dataset[Any]):
    def __init__(self, workload: Workload, batch_size: int) -> None:
        self.stored = [workload.make_sample(index) for index in range(DISTINCT_BATCHES * batch_size)]
        self.load = workload.load

    def __getitem__(self, index: int) -> Any:
        return self.load(self.stored[index])


def taking(name: str, batches: Iterable[Any], count: int) -> Contender:
    """A contender whose run takes `count` batches and returns the last."""
    iterator = iter(batches)
    role: Any = "torchferry" if name == "torchferry" else "peer"
    return Contender(name, role, lambda: next(itertools.islice(iterator, count - 1, None)), batches_per_run=count)


def contests(request: Request) -> Iterator[Contest]:
    name, machine, quick = request.workload, request.machine, request.quick
    workload = LOADERS[name]
    if workload.load is _decoded:
        require("PIL", "pillow")
    # The peers keep a descriptor open for each tensor that they have read ahead, which is more than the usual limit.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    if quick and name == "loader-features":
        workload = replace(workload, make_sample=lambda index: features(10, 128))
    size = 2 if quick else workload.batch_size
    peers_count, own_count = (DISTINCT_BATCHES, DISTINCT_BATCHES) if quick else workload.batches_per_run
    samples = _Samples(workload, size)
    last = list(leaves(workload.collate_fn([samples[index] for index in range(-size, 0)])))
    nbytes = sum(tensor.nbytes for tensor in last)

    def loader(pin_memory: bool = False) -> DataLoader[Any]:
        endless = itertools.cycle(range(len(samples.stored)))
        return DataLoader(
            samples, size, sampler=endless, num_workers=1, collate_fn=workload.collate_fn, pin_memory=pin_memory
        )

    by_hand = peers.movers(machine.device, machine.device)["by hand"]
    contenders = [
        taking("torchferry", ferry.prefetch(loader(), machine.device), own_count),
        taking("by hand", map(by_hand, loader()), peers_count),
        taking("by hand, pinning", map(by_hand, loader(pin_memory=True)), peers_count),
        pinned_copy(machine, nbytes, "up"),
    ]
    description = f"from a loader's worker, in elapsed time per batch: {workload.description}"
    yield Contest(name, "up", description, nbytes, contenders, lambda: last, measures_the_host=True)
