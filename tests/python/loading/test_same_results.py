"""Random loaders under random loops do the same with each of the three lines as without it."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import random
import threading
import time

import lightning.pytorch as pl
import numpy
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from helpers import TYPE
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import torchferry as ferry
from torchferry.lightning import Prefetch, SimAccelerator

DEVICE = torch.device(TYPE, 0)
pytestmark = [
    pytest.mark.integrations,
    pytest.mark.filterwarnings("ignore", "error:These batches come", "error:The batches of"),
]


@dataclasses.dataclass
class Program:
    seed: int
    rows: int
    width: int
    batch_size: int
    order: str
    workers: int
    persistent: bool
    pinned: bool
    loader: str
    ragged: bool
    depth: int
    epochs: list[int]  # how many steps each takes, at most
    habits: set[str]


programs = st.builds(
    Program,
    seed=st.integers(0, 99),
    rows=st.integers(6, 24),
    width=st.sampled_from([3, 5000]),
    batch_size=st.integers(1, 3),
    order=st.sampled_from(["sequential", "shuffled", "own sampler", "stream"]),
    workers=st.integers(0, 2),
    persistent=st.booleans(),
    pinned=st.booleans(),
    loader=st.sampled_from(["plain", "stateful", "changing"]),
    ragged=st.booleans(),
    depth=st.integers(1, 4),
    epochs=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    habits=st.sets(st.sampled_from(["dawdles", "draws", "checkpoints", "changes the dataset", "saves", "overwrites"])),
)


def draws():
    return random.random(), numpy.random.random(), torch.rand(()).item()


class Run:
    """One run of a program. Its log has what the user's code did and saw in this process, in order."""

    def __init__(self, program):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(program.seed)
        self.program, self.log, self.level, self.stream = program, [], 0, itertools.count()
        self.weight = torch.ones(4, device=DEVICE, requires_grad=True)
        self.loader = self.make_loader()

    def note(self, *what):
        self.log.append((*what, threading.current_thread() is threading.main_thread()))

    def sample(self, index):
        self.note("sample", index)
        return {"x": torch.full((self.program.width,), sum(draws())), "index": index, "level": self.level}

    def make_loader(self):
        run, program = self, self.program

        class Rows(Dataset):
            def __len__(self):
                return program.rows

            def __getitem__(self, index):
                return run.sample(index)

        class Stream(IterableDataset):
            def __iter__(self):
                return map(run.sample, itertools.islice(run.stream, program.rows))

        class Sampler:
            def __len__(self):
                return program.rows

            def __iter__(self):
                return (run.note("draw") or random.randrange(program.rows) for _ in range(program.rows))

        class Changing(DataLoader):
            def __iter__(self):
                for batch in super().__iter__():
                    batch["x"].numpy()[0] = random.randrange(2) or batch["x"][0]
                    yield batch

        def collate(samples):
            batch = default_collate(samples)
            return batch | {"extra": [torch.rand(2) for _ in range(program.ragged * samples[0]["index"] % 3)]}

        cls = {"plain": DataLoader, "stateful": StatefulDataLoader, "changing": Changing}[program.loader]
        order = {"shuffled": {"shuffle": True}, "own sampler": {"sampler": Sampler()}}.get(program.order, {})
        workers = {"num_workers": program.workers, "persistent_workers": program.persistent and program.workers > 0}
        dataset = Stream() if program.order == "stream" else Rows()
        return cls(dataset, program.batch_size, collate_fn=collate, pin_memory=program.pinned, **order, **workers)

    def step(self, batch):
        habits, tensors = self.program.habits, torch.utils._pytree.tree_leaves(batch)
        self.note("step", [(one.device, one.dtype, one.stride(), one.tolist()) for one in tensors])
        if "dawdles" in habits:
            time.sleep(0.01)
        if "draws" in habits:
            self.note("drew", draws(), torch.rand((), device=DEVICE).item())
        if "checkpoints" in habits:
            with torch.enable_grad():
                loss = checkpoint(torch.nn.functional.dropout, self.weight, use_reentrant=False).sum()
                self.note("gradient", torch.autograd.grad(loss, self.weight)[0].tolist())
        if "changes the dataset" in habits:
            self.level += 1
        if "saves" in habits and self.program.loader == "stateful":
            self.note("state", repr(self.loader.state_dict()))
        if "overwrites" in habits:
            batch["x"].zero_()

    def loop(self, batches):
        for steps in self.program.epochs:
            for batch in itertools.islice(batches, steps):
                self.step(batch)


class ByHand:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (torch.utils._pytree.tree_map(lambda tensor: tensor.to(DEVICE), batch) for batch in self.loader)


def own_loop(run, ours):
    run.loop(ferry.prefetch(run.loader, DEVICE, depth=run.program.depth) if ours else ByHand(run.loader))


def accelerate(run, ours):
    with contextlib.ExitStack() as stack:
        stack.callback(GradientState._reset_state)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        if ours:
            ferry.compat.install(prefetch=run.program.depth)
            stack.callback(ferry.compat.uninstall)
        configuration = DataLoaderConfiguration(use_stateful_dataloader=run.program.loader == "stateful")
        run.loader = Accelerator(dataloader_config=configuration).prepare(run.loader)
        run.loop(run.loader)


def lightning(run, ours):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == run.program.epochs[self.current_epoch] else None

        def training_step(self, batch, batch_idx):
            run.step(batch)
            return self.scale * 2

        def validation_step(self, batch, batch_idx):
            run.step(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pl.Trainer(
        callbacks=[Prefetch(depth=run.program.depth)] * ours,
        accelerator=SimAccelerator() if TYPE == "sim" else TYPE,
        devices=1,
        max_epochs=len(run.program.epochs),
        val_check_interval=2,
        limit_val_batches=2,
        barebones=True,
    )
    trainer.fit(Module(), run.loader, run.make_loader())


@pytest.mark.parametrize("line", [own_loop, accelerate, lightning])
@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(program=programs)
def test_a_program_does_the_same_with_the_line_as_without(line, program):
    logs = []
    for ours in (False, True):
        line(run := Run(program), ours)
        logs.append([*run.log, draws()])
        for worker in multiprocessing.active_children():  # collecting a loader in a cycle waits five seconds for each
            worker.terminate()
            worker.join()
    assert any(entry[0] == "step" for entry in logs[0])
    assert logs[1] == logs[0]
