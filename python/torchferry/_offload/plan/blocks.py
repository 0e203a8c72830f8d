"""Finds the blocks of a model: the modules whose weights are copied to the device together."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import nn

BlockClasses = type[nn.Module] | str | Iterable[type[nn.Module] | str] | None
Matcher = Callable[[nn.Module], bool]

LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Components(nn.Module):
    """The models of a pipeline as one module, so that they share a budget."""

    def __init__(self, components: Mapping[str, object]) -> None:
        super().__init__()
        for name, component in components.items():
            if isinstance(component, nn.Module):
                self.add_module(name, component)


def as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(components := getattr(model, "components", None), Mapping):
        return Components(components)
    raise TypeError(f"Expected a torch.nn.Module or a diffusers pipeline, but got a {type(model).__name__}.")


def roots_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that the user knows as models, by the prefix of their tensors' names."""
    if isinstance(model, Components):
        return {f"{name}.": component for name, component in model.named_children()}
    return {"": model}


def layers_of(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """The outermost elements of the model's lists that are called, each with its name."""
    layers = []
    for name, child in model.named_children():
        is_layer = isinstance(model, LISTS) and is_callable(child)
        layers += [(prefix + name, child)] if is_layer else layers_of(child, f"{prefix}{name}.")
    return layers


def block_matcher(model: nn.Module, blocks: BlockClasses) -> Matcher:
    if blocks is None:
        return lambda module: False
    wanted = list(blocks) if isinstance(blocks, Iterable) and not isinstance(blocks, str | nn.Module) else [blocks]
    for item in wanted:
        if not isinstance(item, str) and not (isinstance(item, type) and issubclass(item, nn.Module)):
            raise TypeError(f"blocks takes module classes or their names, but got a {type(item).__name__}.")

    def matches(module: nn.Module) -> bool:
        return any(cls in wanted or cls.__name__ in wanted for cls in type(module).__mro__)

    if wanted and not any(map(matches, model.modules())):
        names = ", ".join(item.__name__ if isinstance(item, type) else str(item) for item in wanted)
        raise ValueError(f"blocks names {names}, but the model has no module of such a class.")
    return matches


def is_callable(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


class FoundBlock(NamedTuple):
    name: str
    module: nn.Module
    parts: list["FoundBlock"]  # that take its place under a budget that does not hold it
    is_stage: bool  # they do so unless the budget holds it twice


class BlockFinder:
    """Blocks are the outermost elements of a model's lists of layers, and the small modules that lie outside them.

    They do not depend on the budget, so that a larger budget never needs larger slots.
    """

    def __init__(self, streamed_bytes: Callable[[nn.Module], int], matches: Matcher, model: nn.Module) -> None:
        self._bytes = streamed_bytes
        self._matches = matches
        self._total = streamed_bytes(model)

    def find(self, module: nn.Module, name: str = "", parent: nn.Module | None = None) -> list[FoundBlock]:
        if self._bytes(module) == 0:
            return []
        if is_callable(module) and (self._matches(module) or not self._is_composite(module)):
            return [FoundBlock(name, module, [], False)]

        def parts() -> list[FoundBlock]:
            children = ((f"{name}.{key}" if name else key, child) for key, child in module.named_children())
            return [block for key, child in children for block in self.find(child, key, module)]

        if (
            not is_callable(module)
            or isinstance(parent, Components | None)
            or any(map(self._matches, module.modules()))
        ):
            return parts()
        stacked = [layer for inner in module.modules() for layer in self._like_layers(inner)]
        if isinstance(parent, LISTS):
            # Splitting a block into single layers costs one copy per layer, so it is the last resort.
            is_stage = any(map(self._is_composite, stacked))
            if is_stage and self._bytes(module) > self._total // 8 and not self._has_twins(module, parent):
                return parts()
            return [FoundBlock(name, module, parts() if stacked else [], is_stage)]
        # A module with weights of its own tends to read its children's too, as nn.MultiheadAttention does.
        has_own = any(True for _ in module.parameters(recurse=False))
        if has_own and not any(isinstance(inner, LISTS) for inner in module.modules()):
            return [FoundBlock(name, module, [], False)]
        return (
            parts() if stacked or self._bytes(module) > self._total // 4 else [FoundBlock(name, module, parts(), True)]
        )

    def _has_twins(self, module: nn.Module, parent: nn.Module) -> bool:
        return sum(self._bytes(other) == self._bytes(module) for other in parent.children()) > 2

    def _is_composite(self, module: nn.Module) -> bool:
        return any(map(self._bytes, module.children()))

    def _like_layers(self, module: nn.Module) -> list[nn.Module]:
        """The elements of a list that share their class with another. A Sequential needs three, if they are single
        layers, so that a two-layer perceptron stays whole."""
        layers = [child for child in module.children() if self._bytes(child)] if isinstance(module, LISTS) else []
        repeats = Counter(map(type, layers))
        in_a_chain = is_callable(module)
        return [layer for layer in layers if repeats[type(layer)] > 1 + (in_a_chain and not self._is_composite(layer))]
