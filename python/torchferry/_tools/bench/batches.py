"""The batches that are moved, and a plain walk over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Batch:
    description: str
    make: Callable[[bool], Any]
    """Takes `quick`, which shrinks the large ones."""
    pinned: bool = False
    dtype: torch.dtype | None = None


def _tokens(quick: bool) -> Any:
    return {name: torch.randint(30_000, (32, 128)) for name in ("input_ids", "attention_mask", "labels")}


def detection_target(image: int) -> dict[str, torch.Tensor]:
    objects = 3 + image % 17
    return {
        "image_id": torch.tensor(image),
        "boxes": torch.rand(objects, 4),
        "labels": torch.randint(91, (objects,)),
        "area": torch.rand(objects).double(),
        "iscrowd": torch.randint(2, (objects,)).bool(),
    }


def _images(quick: bool) -> Any:
    count = 4 if quick else 64
    return torch.rand(count, 3, 224, 224), torch.randint(1000, (count,))


def _state_dict(quick: bool) -> Any:
    layers, width = (2, 256) if quick else (12, 512)
    layer = torch.nn.TransformerEncoderLayer(width, nhead=8, dim_feedforward=4 * width)
    return torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).state_dict()


def features(count: int, length: int = 256) -> dict[str, torch.Tensor]:
    return {f"feature{index}": torch.rand(length) for index in range(count)}


BATCHES = {
    "one": Batch("one tensor", lambda quick: torch.rand(64)),
    "tokens": Batch("a token batch, 3 tensors", _tokens),
    "detection": Batch(
        "detection targets, 320 tensors", lambda quick: [detection_target(image) for image in range(64)]
    ),
    "features": Batch("1,000 features", lambda quick: features(1000)),
    "images": Batch("an image batch", _images),
    "images-pinned": Batch("an image batch in pinned memory", _images, pinned=True),
    "images-bf16": Batch("an image batch cast to bfloat16", _images, dtype=torch.bfloat16),
    "state-dict": Batch("a transformer's state_dict", _state_dict),
}


def leaves(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    else:
        for child in batch.values() if hasattr(batch, "values") else batch:
            yield from leaves(child)


def mapped(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, dict):
        return {key: mapped(function, child) for key, child in batch.items()}
    return [mapped(function, child) for child in batch]


def ends(batch: Any) -> list[torch.Tensor]:
    """Copies of the first and last values of each tensor, which are enough to tell a wrong one."""
    return [end.clone() for tensor in leaves(batch) for end in (tensor.view(-1)[:64], tensor.view(-1)[-64:])]


def cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def refill(batch: Any) -> list[torch.Tensor]:
    """Give every tensor new values, and return them on the host."""
    drawn = []
    for tensor in leaves(batch):
        values = torch.empty_like(tensor, device="cpu")
        drawn.append(values.uniform_() if values.is_floating_point() else values.random_())
        tensor.copy_(values)
    return drawn
