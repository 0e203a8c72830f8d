"""torchvision's images, boxes and masks. Only public names are used."""

from torchferry._support.library import definer_of
from torchferry._support.rules import CONTAINER, Rule


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    """Their `__torch_function__` makes of `to` what the engine does."""
    is_known = definer_of(cls, "__torch_function__").__module__.startswith("torchvision.tv_tensors")
    return CONTAINER if is_known else None
