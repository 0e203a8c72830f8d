"""Matches the names of a model's tensors to those of a checkpoint."""

from collections.abc import Iterable, Sequence

from torch import nn

from torchferry._offload.checkpoint import Tensors, naming


class CheckpointNames:
    def __init__(self, model: nn.Module, names: Sequence[str], checkpoint: Tensors) -> None:
        try:
            keys = set(checkpoint.keys())
        except (OSError, ValueError) as error:
            raise naming(names[0] if names else "", error) from error
        # The keys are the names as they are, or with the base model's prefix added, or with it removed. One rule must
        # serve all names, or a head's `norm` could get the values of the base model's `norm`.
        readings = [{name: name for name in names}]
        if base := getattr(model, "base_model_prefix", None):
            prefix = f"{base}."
            readings.append({name: prefix + name for name in names})
            shadowed = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
            readings.append(
                {name: name.removeprefix(prefix) for name in names if name.startswith(prefix) or name not in shadowed}
            )
        matches = [{name: key for name, key in reading.items() if key in keys} for reading in readings]
        self._keys = max(matches, key=len)
        self._unused = sorted(map(str, keys - set(self._keys.values())))
        # Building a model on meta can undo its ties, but transformers still lists them.
        for pair in (getattr(model, "all_tied_weights_keys", None) or {}).items():
            for name, twin in (pair, pair[::-1]):
                if twin in self._keys:
                    self._keys.setdefault(name, self._keys[twin])

    def find(self, aliases: Iterable[str]) -> str | None:
        return next((self._keys[name] for name in aliases if name in self._keys), None)

    def require(self, aliases: Sequence[str]) -> str:
        key = self.find(aliases)
        if key is None:
            hint = f" It has {self._unused[0]!r}, which the model has not." if self._unused else ""
            raise ValueError(f"The checkpoint has no tensor {aliases[0]!r}.{hint}")
        return key
