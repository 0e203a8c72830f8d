"""Small models, and measures of the simulated device, that the offload tests share."""

import copy
import gc

import torch
from helpers import MODULE, TYPE
from torch import nn

import torchferry as ferry
from torchferry._offload.checkpoint import match_checkpoint

DEVICE = torch.device(f"{TYPE}:1")
WIDTH = 64
BLOCK = 4 * (WIDTH * WIDTH + WIDTH)  # bytes


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, *, scale=1.0):
        return x + torch.tanh(self.linear(x)) * scale


class Stack(nn.Module):
    def __init__(self, count=8, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(count))

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            x = self.layers[index](x)
        return x


def offloaded(model, slots=2, **options):
    """The model, offloaded with room for `slots` blocks, and a copy that stays on the CPU."""
    reference = copy.deepcopy(model)
    return ferry.offload(model, DEVICE, **{"budget": slots * BLOCK, **options}), reference


def sample():
    return torch.randn(2, WIDTH)


def assert_agree(model, reference, *args, runs=2, **kwargs):
    args = args or (sample(),)
    expected = reference(*args, **kwargs)
    for _ in range(runs):
        torch.testing.assert_close(model(*args, **kwargs).cpu(), expected)


def allocated(device=DEVICE):
    gc.collect()
    return MODULE.memory_allocated(device)


def counted(work):
    before = ferry.sim.counters()
    work()
    return {name: value - before[name] for name, value in ferry.sim.counters().items()}


def on_meta(build):
    with torch.device("meta"):
        return build()


def stored_by_name(model, checkpoint):
    stored = match_checkpoint(model, checkpoint).stored
    return {name: stored[id(one)] for name, one in model.state_dict(keep_vars=True).items() if id(one) in stored}
