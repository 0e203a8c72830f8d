"""Random module graphs and random everyday calls give what a resident twin gives, and have no race."""

import copy
import random

import pytest
import torch
from helpers import MODULE, TYPE
from offload_models import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

WIDTH = 32
MATRIX = 4 * WIDTH * WIDTH


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight.detach()
        return x @ weight.to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.weight.T.to(gradient.dtype), None


USES = {
    "linear": lambda block, x: block.linear(x),
    "view": lambda block, x: x @ torch.cat(block.linear.weight.t().chunk(2)),
    "cast": lambda block, x: (x.double() @ block.linear.weight.double()).to(x.dtype),
    "context": lambda block, x: KeepsOnContext.apply(x, block.linear.weight),
    "checkpoint": lambda block, x: checkpoint(block.linear, x, use_reentrant=False),
    "norm": lambda block, x: nn.functional.batch_norm(
        x.to(block.table.dtype), block.table[0], block.table[1], training=block.training
    ),
    "neighbour": lambda block, x: block.neighbour[0].linear(x),
}


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=draw.random() < 0.5).requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.uses = draw.sample(sorted(USES), draw.randint(1, 3))
        self.register_buffer("table", torch.ones(WIDTH, WIDTH) if "norm" in self.uses else None)

    def forward(self, x, losses):
        for use in self.uses:
            x = x + torch.tanh(USES[use](self, x * self.gain))
        losses.append(self.linear(x).square().mean())
        return x


class Graph(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.blocks = nn.ModuleList(Block(draw) for _ in range(draw.randint(3, 7)))
        for block in self.blocks:
            block.neighbour = [draw.choice(self.blocks)]
            if draw.random() < 0.15:
                block.linear.weight = draw.choice(self.blocks).linear.weight
        self.reads_directly = draw.random() < 0.3

    def forward(self, x, order, reentrant):
        losses = []
        for index in order:
            block = self.blocks[index % len(self.blocks)]
            x = block(x, losses) if reentrant is None else checkpoint(block, x, [], use_reentrant=reentrant)
        if self.reads_directly:
            x = nn.functional.linear(x, self.blocks[0].linear.weight)
        return x.float().square().mean() + sum(losses[::2])


class Program:
    """Makes the same calls for the same seed, and notes all that it sees."""

    def __init__(self, model, seed):
        self.model, self.draw, self.seen, self.held = model, random.Random(seed), [], []
        self.stream = MODULE.Stream(DEVICE)

    def loss(self):
        draw, dtype = self.draw, self.model.blocks[0].gain.dtype
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(draw.randrange(99))).to(DEVICE, dtype)
        order = range(len(self.model.blocks)) if draw.random() < 0.6 else draw.choices(range(7), k=draw.randint(1, 8))
        reentrant = draw.choice([None, None, False, True]) if torch.is_grad_enabled() else None
        with torch.autocast(TYPE, torch.bfloat16, enabled=draw.random() < 0.3 and dtype == torch.float32):
            return self.model(x.requires_grad_(torch.is_grad_enabled()), order, reentrant)

    def infer(self):
        with self.draw.choice([torch.no_grad, torch.no_grad, torch.enable_grad])():
            self.seen.append(self.loss().detach())

    def train(self):
        self.model.zero_grad()
        with torch.enable_grad():
            losses = [self.loss() for _ in range(self.draw.randint(1, 2))]
        if self.draw.random() < 0.3:
            self.infer()
        for loss in losses:
            loss.backward()
        for weight in (weight for weight in self.model.parameters() if weight.grad is not None):
            weight.sub_(weight.grad.clamp(-1, 1), alpha=0.01)
            self.seen.append(weight.grad)

    def train_on_another_stream(self):
        self.stream.wait_stream(MODULE.current_stream(DEVICE))
        with MODULE.stream(self.stream):
            self.train()
        MODULE.synchronize(DEVICE)

    def write(self):
        weight = self.draw.choice(self.model.blocks).linear.weight
        self.draw.choice([weight.neg_, weight.data[3:5].zero_, lambda: setattr(weight, "data", weight.flip(0))])()

    def save_and_load(self):
        state = self.model.state_dict()
        self.held = [state] if self.draw.random() < 0.5 else []
        self.seen.append({name: tensor.clone() for name, tensor in state.items()})
        if self.draw.random() < 0.5:
            self.model.load_state_dict({name: 0.9 * tensor for name, tensor in state.items()})

    def write_to_the_state_dict(self):
        for state in self.held or [self.model.state_dict()]:
            self.draw.choice([tensor for tensor in state.values() if tensor.ndim == 2]).data.mul_(0.5)

    def cast(self):
        self.model.to(self.draw.choice([torch.float32, torch.float64]))

    def switch_mode(self):
        self.model.train(self.draw.random() < 0.5)

    def run(self):
        calls = [self.infer, self.train, self.train, self.train_on_another_stream]
        calls += [self.write, self.save_and_load, self.write_to_the_state_dict, self.cast, self.switch_mode]
        for call in self.draw.choices(calls, k=8):
            call()
        return self.seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_sees_no_difference(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model = Graph(draw)
    resident = copy.deepcopy(model).to(DEVICE)
    from_disk = {"checkpoint": copy.deepcopy(model.state_dict()), "host_budget": draw.choice([20, 40]) * MATRIX}
    options = from_disk if draw.random() < 0.3 else {}
    ferry.offload(model, DEVICE, budget=draw.randint(3, 7) * MATRIX, train=True, **options)
    with ferry.sim.check():
        ours = Program(model, seed).run()
    torch.testing.assert_close(ours, Program(resident, seed).run(), check_device=False, rtol=0, atol=0)
    torch.testing.assert_close(ferry.restore(model).state_dict(), resident.cpu().state_dict(), rtol=0, atol=0)
