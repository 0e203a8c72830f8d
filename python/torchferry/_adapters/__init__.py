"""One module per library, which alone names that library's internals. None is imported before the program uses it.

To have the walk enter another library's batches, give that library a module with a `rule_for`, and a row below.
"""

from torchferry._adapters import tensordict, torch_geometric, torchvision, transformers
from torchferry._adapters.torch import batches as torch_batches
from torchferry._support.library import package_of
from torchferry._support.rules import OPAQUE, Rule, RuleFor


def _configuration_rule(cls: type, is_leaf: bool) -> Rule | None:
    """Reading a value of a configuration evaluates it, which may fail or have effects."""
    return None if issubclass(cls, dict) or hasattr(cls, "to") else OPAQUE


# By the package of a class, or of one of its bases.
_RULES: dict[str, RuleFor] = {
    "configparser": _configuration_rule,
    "omegaconf": _configuration_rule,
    "tensordict": tensordict.rule_for,
    "torch": torch_batches.rule_for,
    "torch_geometric": torch_geometric.rule_for,
    "torchvision": torchvision.rule_for,
    "transformers": transformers.rule_for,
}


def library_rule_for(cls: type, is_leaf: bool) -> Rule | None:
    """A subclass that overrides its library's `to` gets no rule, and so is moved by that method."""
    # A decorator such as `tensorclass` gives a class its `to`, and no base.
    for definition in (*cls.__mro__[:-1], getattr(cls, "to", None)):
        rule_for = _RULES.get(package_of(definition))
        if rule_for is not None and (rule := rule_for(cls, is_leaf)) is not None:
            return rule
    return torch_batches.pytree_rule_for(cls) if is_leaf else None
