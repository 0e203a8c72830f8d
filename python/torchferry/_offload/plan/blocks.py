"""Finds the blocks of a model: the modules whose weights are copied to the device together."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import nn

BlockClasses = type[nn.Module] | str | Iterable[type[nn.Module] | str] | None
Matcher = Callable[[nn.Module], bool]

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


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


class BlockFinder:
    """Blocks are the outermost elements of a model's lists of layers, and the small modules that lie outside them."""

    def __init__(self, streamed_bytes: Callable[[nn.Module], int], matches: Matcher, budget: int) -> None:
        self._bytes = streamed_bytes
        self._matches = matches
        self._budget = budget

    def find(
        self, module: nn.Module, name: str = "", parent: nn.Module | None = None
    ) -> Iterator[tuple[str, nn.Module]]:
        if self._bytes(module) == 0:
            return
        if self._is_block(module, is_root=isinstance(parent, Components | None), listed=isinstance(parent, _LISTS)):
            yield name, module
            return
        for child_name, child in module.named_children():
            yield from self.find(child, f"{name}.{child_name}" if name else child_name, module)

    def _is_block(self, module: nn.Module, is_root: bool, listed: bool) -> bool:
        if not is_callable(module):
            return False
        if self._matches(module) or not self._is_composite(module):
            return True
        if is_root or any(map(self._matches, module.modules())):
            return False
        two_fit = 2 * self._bytes(module) <= self._budget
        stacked = [layer for inner in module.modules() for layer in self._like_layers(inner)]
        if listed:
            # Splitting a block into single layers costs one copy per layer, so it is the last resort.
            fits = two_fit if any(map(self._is_composite, stacked)) else self._bytes(module) <= self._budget
            return fits or not stacked
        if stacked:
            return False
        # A module with weights of its own tends to read its children's too, as nn.MultiheadAttention does.
        has_own = any(True for _ in module.parameters(recurse=False))
        return two_fit or (has_own and not any(isinstance(inner, _LISTS) for inner in module.modules()))

    def _is_composite(self, module: nn.Module) -> bool:
        return any(map(self._bytes, module.children()))

    def _like_layers(self, module: nn.Module) -> list[nn.Module]:
        """The elements of a list that share their class with another. A Sequential needs three, if they are single
        layers, so that a two-layer perceptron stays whole."""
        layers = [child for child in module.children() if self._bytes(child)] if isinstance(module, _LISTS) else []
        repeats = Counter(map(type, layers))
        in_a_chain = is_callable(module)
        return [layer for layer in layers if repeats[type(layer)] > 1 + (in_a_chain and not self._is_composite(layer))]
