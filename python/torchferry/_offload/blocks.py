"""Finds the modules whose weights travel together."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn

BlockClasses = type[nn.Module] | str | Iterable[type[nn.Module] | str] | None
Matcher = Callable[[nn.Module], bool]

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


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

    def find(self, module: nn.Module, name: str = "", listed: bool = False) -> Iterator[tuple[str, nn.Module]]:
        if self._bytes(module) == 0:
            return
        if self._is_block(module, is_root=not name, listed=listed):
            yield name, module
            return
        for child_name, child in module.named_children():
            yield from self.find(child, f"{name}.{child_name}" if name else child_name, isinstance(module, _LISTS))

    def _is_block(self, module: nn.Module, is_root: bool, listed: bool) -> bool:
        if not is_callable(module):
            return False
        if self._matches(module) or not any(map(self._bytes, module.children())):
            return True
        if is_root or any(map(self._matches, module.modules())):
            return False
        two_fit = 2 * self._bytes(module) <= self._budget
        holds_stack = any(map(self._is_stack, module.modules()))
        if listed:
            return two_fit or not holds_stack
        if holds_stack:
            return False
        # A module with weights of its own tends to read its children's too, as nn.MultiheadAttention does.
        has_own = any(True for _ in module.parameters(recurse=False))
        return two_fit or (has_own and not any(isinstance(inner, _LISTS) for inner in module.modules()))

    def _is_stack(self, module: nn.Module) -> bool:
        """Whether the module is a list of like layers. The two linear layers of a perceptron are not."""
        if not isinstance(module, _LISTS):
            return False
        repeats = Counter(type(child) for child in module.children() if self._bytes(child))
        most = max(repeats.values(), default=0)
        return most >= 3 or (most == 2 and (len(module) == 2 or not is_callable(module)))
