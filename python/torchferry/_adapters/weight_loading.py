"""What the adapters of transformers and diffusers both tell the code that takes over their loading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

State = dict[str, torch.Tensor]


class Span(NamedTuple):
    """Where a file has the bytes of one contiguous tensor."""

    key: str
    offset: int
    shape: Sequence[int]
    dtype: torch.dtype


@dataclass
class WeightLoad:
    """A library is about to fill one model from its files."""

    model: nn.Module
    files: Sequence[Any]
    run_whole: Callable[[], Any]  # as the library would
    run_on: Callable[[State], Any] | None  # with these tensors in place of the files'; None if the library cannot
    dequantizes: bool  # a quantizer applies the scales, and leaves ordinary weights
    quantized_by: str | None  # the method, if the files are quantized and stay so
    spans: Sequence[Span] | None = None  # if the library has read the one file's header itself


class Interceptor(Protocol):
    def defer_spans(self, file: Any, spans: Sequence[Span], /) -> State | None: ...
    def read_file(self, original: Callable[..., Any], file: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def load(self, load: WeightLoad, /) -> Any: ...


def method_of(quantizer: Any) -> str | None:
    """For `WeightLoad.quantized_by`. Both libraries' quantizers have these attributes."""
    if quantizer is None or not quantizer.pre_quantized:
        return None
    method = quantizer.quantization_config.quant_method
    return str(getattr(method, "value", method))


def keep_on_cpu(device_map: dict[str, Any] | None) -> None:
    """A quantizer may have chosen the GPU by itself. The library goes on to use this very dict."""
    if device_map:
        device_map.update(dict.fromkeys(device_map, "cpu"))
