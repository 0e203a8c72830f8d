"""Rules for PackedSequence, and for the types that are registered with torch's pytree."""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from torchferry._adapters.torch import TORCH
from torchferry._C import Handling
from torchferry._support.rules import Opened, Rule

TORCH.require("types that are registered with pytree")


def open_packed_sequence(packed: PackedSequence, device: torch.device | None, snapshot: bool) -> Opened:
    cls, children = type(packed), packed._asdict()
    sizes = children.pop("batch_sizes")  # they stay on the host
    if snapshot:
        sizes = sizes.clone()
    return Opened(children, lambda moved: cls(moved[0], sizes, *moved[1:]), constants=sizes)


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    return Rule(Handling.OPEN, open_packed_sequence) if getattr(cls, "to", None) is PackedSequence.to else None


def _open_pytree_node(obj: Any, device: torch.device | None, snapshot: bool) -> Opened:
    node = pytree.SUPPORTED_NODES[type(obj)]
    children: Any
    if node.flatten_with_keys_fn is None:
        children, context = node.flatten_fn(obj)
    else:
        pairs, context = node.flatten_with_keys_fn(obj)
        by_name = {getattr(key, "name", getattr(key, "key", None)): child for key, child in pairs}
        children = by_name if len(by_name) == len(pairs) and None not in by_name else [child for _, child in pairs]
    return Opened(children, lambda moved: node.unflatten_fn(moved, context), constants=context)


def pytree_rule_for(cls: type) -> Rule | None:
    return Rule(Handling.OPEN_BY_USER, _open_pytree_node) if cls in pytree.SUPPORTED_NODES else None
