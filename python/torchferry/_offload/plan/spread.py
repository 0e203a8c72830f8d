"""Spreads a model over a list of devices."""

from collections import Counter
from itertools import chain

import torch
from torch import nn

from torchferry._C import Tier
from torchferry._offload.plan.blocks import layers_of
from torchferry._offload.plan.budgets import device_bytes
from torchferry._offload.plan.device_map import Destination, DeviceMap
from torchferry._offload.weights import parts
from torchferry._support.sizes import Budget


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    """A tied tensor comes once for each of its names."""
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return [tensor for _, tensor in named]


def _bytes_of(module: nn.Module) -> int:
    pieces = (one for tensor in _tensors(module) for one in (tensor, *parts.inner_tensors(tensor)))
    return sum({id(one): one.numel() * one.element_size() for one in pieces if not parts.is_wrapper(one)}.values())


def spread(model: nn.Module, device_map: DeviceMap, budget: Budget) -> DeviceMap:
    """Makes the model's last layers resident on the other devices, each in proportion to its budget.

    The first layer, those that share a weight, and all that lies outside the layers are left to the main device.
    """
    if not device_map.others:
        return device_map
    budgets = {device: device_bytes(budget, device) for device in (device_map.main_device, *device_map.others)}
    everywhere = Counter(map(id, _tensors(model)))
    layers = [
        (name, size)
        for name, layer in layers_of(model)
        if (size := _bytes_of(layer))
        and all(everywhere[one] == count for one, count in Counter(map(id, _tensors(layer))).items())
    ][1:]
    share = _bytes_of(model) / max(sum(budgets.values()), 1)
    destinations = dict(device_map.destinations)
    for device in reversed(device_map.others):
        used = 0
        while layers and used < share * budgets[device] and used + layers[-1][1] <= budgets[device]:
            name, size = layers.pop()
            destinations[name] = Destination(device, Tier.DEVICE)
            used += size
    return device_map._replace(destinations=destinations)
