import collections
import contextlib
import dataclasses
import json
import pickle
import signal
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from helpers import TYPE, eventually
from lightning.fabric import Fabric
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from torchferry import compat, prefetch, register, sim
from torchferry._loading import handoff
from torchferry.lightning import PredictionWriter, Prefetch, SimAccelerator

DEVICE = torch.device(TYPE, 0)
ONLY_ON_SIM = pytest.mark.skipif(TYPE != "sim", reason="tests SimAccelerator")
pytestmark = [
    pytest.mark.integrations,
    pytest.mark.filterwarnings(
        "error:The batches of", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
    ),
]


def samples(count=12):
    return [{"index": i, "x": torch.tensor([i / 10, 1.0]), "y": torch.tensor([i % 3.0])} for i in range(count)]


def loader(count=12, **options):
    return DataLoader(samples(count), batch_size=2, **options)


class Steps:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1)
        self.seen = []

    def step(self, batch):
        if isinstance(batch, list):
            return sum(map(self.step, batch))
        assert batch["x"].device == self.device
        loss = (self.layer(batch["x"]) - batch["y"]).square().mean()
        self.seen.append((self.trainer.state.stage.value, batch["index"].tolist(), loss.item()))
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.step(batch), batch_size=2)

    def test_step(self, batch, batch_idx):
        self.step(batch)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"index": batch["index"], "y": self.layer(batch["x"])}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Model(Steps, pl.LightningModule):
    pass


def make_trainer(*callbacks, package=pl, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = {"accelerator": SimAccelerator() if TYPE == "sim" else TYPE, "devices": 1, "max_epochs": 2}
    return package.Trainer(callbacks=list(callbacks), **(quiet | defaults | options))


def run_all_loops(*callbacks, package=pl, **options):
    model = type("Model", (Steps, package.LightningModule), {})()
    trainer = make_trainer(*callbacks, package=package, **options)
    before = sim.counters()["h2d"]
    trainer.fit(model, loader(shuffle=True), [loader(6), loader(4)])
    trainer.validate(model, loader(), verbose=False)
    trainer.test(model, loader(), verbose=False)
    predictions = [batch["y"].tolist() for batch in trainer.predict(model, loader())]
    return (model.seen, predictions), sim.counters()["h2d"] - before


@pytest.mark.parametrize("package", [pl, pytorch_lightning], ids=["lightning", "pytorch_lightning"])
def test_the_same_numbers_with_one_copy_a_batch(package):
    expected, their_copies = run_all_loops(package=package)
    saved = 2 * (len(expected[0]) + len(expected[1]))
    assert run_all_loops(Prefetch(), package=package) == (expected, their_copies - saved)
    compat.install()
    try:
        assert run_all_loops(package=package) == (expected, their_copies - saved)
    finally:
        compat.uninstall()


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 3, "limit_val_batches": 1},
        {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2},
        {"max_steps": 8, "accumulate_grad_batches": 2},
        {"precision": "bf16-true"},
        {"precision": "bf16-mixed"},
    ],
    ids=lambda options: "-".join(map(str, options.items())),
)
def test_prefetching_follows_the_trainers_options(options):
    assert run_all_loops(Prefetch(depth=3, packed=True), **options)[0] == run_all_loops(**options)[0]


def test_mixed_precision_casts():
    predictions = make_trainer(precision="bf16-mixed").predict(Model(), loader())
    assert predictions[0]["y"].dtype == torch.bfloat16


class Stream(IterableDataset):
    """Has no length, and continues in each epoch where it stopped."""

    def __init__(self, count):
        self.samples = iter(samples(count))

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("thread", [None, True, False])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: DataLoader(Stream(20), 2), {"limit_train_batches": 3}),
        (lambda: DataLoader(Stream(7), 2), {"max_epochs": 1}),
        (lambda: CombinedLoader([loader(), loader(4)], "max_size_cycle"), {}),
    ],
    ids=["limited-stream", "stream", "combined"],
)
def test_no_batch_is_lost_or_repeated(make, options, thread):
    plain, prefetched = Model(), Model()
    make_trainer(**options).fit(plain, make())
    make_trainer(Prefetch(thread=thread), **options).fit(prefetched, make())
    assert prefetched.seen == plain.seen


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("thread", [None, False])
def test_a_stream_goes_on_where_max_steps_left_it(accumulate, thread):
    def seen(*callbacks):
        model, stream = Model(), DataLoader(Stream(40), 2)
        for _ in range(2):
            make_trainer(*callbacks, max_steps=3, accumulate_grad_batches=accumulate).fit(model, stream)
        return model.seen

    assert seen(Prefetch(thread=thread)) == seen()


def test_a_loop_may_take_more_batches_than_max_steps():
    class StepsRarely(Model):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.step(batch))
            if batch_idx % 3 == 2:
                self.optimizers().step()

    def seen(*callbacks):
        model = StepsRarely()
        model.automatic_optimization = False
        make_trainer(*callbacks, max_steps=2).fit(model, loader(20))
        return model.seen

    assert len(seen()) == 6 and seen(Prefetch()) == seen(Prefetch(thread=True)) == seen()


@pytest.mark.parametrize("sized", [True, False])
def test_training_and_validation_may_share_a_file(sized):
    class Rows(Dataset):
        def __getitem__(self, index):
            self.position = index
            time.sleep(0.005)
            return samples(24)[self.position]

    def seen(*callbacks):
        rows, model = Rows(), Model()
        validation = DataLoader(rows, 2, sampler=range(20, 24))
        unsized = type("Unsized", (), {"__iter__": lambda self: iter(validation)})()
        trainer = make_trainer(*callbacks, val_check_interval=2, max_epochs=1)
        trainer.fit(model, DataLoader(rows, 2, sampler=range(16)), validation if sized else unsized)
        return model.seen

    assert seen(Prefetch()) == seen()


def test_a_loader_that_has_ended_is_not_asked_again():
    class Rewinding:
        batches = None

        def __iter__(self):
            return self

        def __next__(self):
            self.batches = self.batches or iter(loader(6))
            try:
                return next(self.batches)
            except StopIteration:
                self.batches = None
                raise

    def seen(*callbacks):
        model = Model()
        make_trainer(*callbacks, val_check_interval=1, max_epochs=1, max_steps=20).fit(model, Rewinding(), loader(2))
        return model.seen

    assert seen(Prefetch(depth=4, thread=False)) == seen()


class Pickling(Model):
    def on_train_batch_end(self, *_):
        self.seen = [len(pickle.dumps(self.trainer))]


@pytest.mark.parametrize("thread", [None, True])
def test_a_running_trainer_can_be_pickled_for_a_spawned_worker(thread):
    model = Pickling()
    make_trainer(Prefetch(thread=thread), max_epochs=1).fit(model, loader(4, num_workers=1))
    assert model.seen[0] > 0


def test_ctrl_c_does_not_wait_for_a_loader_that_is_stuck():
    stuck, released = threading.Event(), threading.Event()

    def batches():
        yield from loader(4)
        stuck.set()
        released.wait(30)
        released.set()

    class Interrupted(Model):
        def training_step(self, batch, batch_idx):
            assert stuck.wait(30)
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    try:
        trainer = make_trainer(Prefetch(depth=3, thread=True))
        with contextlib.suppress(SystemExit):  # Older releases of Lightning return instead.
            trainer.fit(Interrupted(), batches())
        assert trainer.interrupted and not released.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, handler)


def test_persistent_workers_survive_an_epoch_that_ends_early():
    class Impatient(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    model, given = Impatient(), loader(num_workers=1, persistent_workers=True)
    trainer = make_trainer(Prefetch())
    trainer.fit(model, given)
    assert [indices for _, indices, _ in model.seen] == [[0, 1], [2, 3]] * 2
    assert trainer.train_dataloader is given


@pytest.mark.parametrize("thread", [None, True])
@pytest.mark.parametrize("steps", [6, 8])
def test_a_resumed_run_has_the_same_batches(tmp_path, steps, thread):
    def shuffled():
        return loader(sampler=DistributedSampler(samples(), num_replicas=1, rank=0))

    first = make_trainer(max_steps=steps)
    first.fit(Model(), shuffled())
    first.save_checkpoint(tmp_path / "run.ckpt")
    plain, prefetched = Model(), Model()
    make_trainer(max_epochs=4).fit(plain, shuffled(), ckpt_path=tmp_path / "run.ckpt")
    make_trainer(Prefetch(thread=thread), max_epochs=4).fit(prefetched, shuffled(), ckpt_path=tmp_path / "run.ckpt")
    assert prefetched.seen == plain.seen != []


def test_a_thread_loads_the_next_batch_during_a_step():
    loaded = threading.Event()

    def batches():
        yield from loader(4)
        loaded.set()

    class Waiting(Model):
        def on_predict_batch_start(self, batch, batch_idx):
            assert loaded.wait(30)

    assert len(make_trainer(Prefetch(depth=4, thread=True)).predict(Waiting(), batches())) == 2


def test_a_loaders_error_arrives_in_its_place():
    def batches():
        yield from loader(6)
        raise OSError("unreadable")

    model = Model()
    with pytest.raises(OSError, match="unreadable"):
        make_trainer(Prefetch(), limit_train_batches=9).fit(model, batches())
    assert len(model.seen) == 3


def test_the_batches_of_workers_are_copied_ahead_and_only_once():
    class Counting(Model):
        def on_train_start(self):
            self.before = sim.counters()["h2d"]

        def training_step(self, batch, batch_idx):
            eventually(lambda: sim.counters()["h2d"] - self.before == min(batch_idx + 3, 6))
            return self.step(batch)

    model = Counting()
    make_trainer(Prefetch(), max_epochs=1).fit(model, loader(num_workers=1))
    assert len(model.seen) == 6


def test_a_hook_may_change_the_batch_on_the_cpu_unless_the_loader_is_run_ahead():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(num_workers=1)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            time.sleep(0.02)
            batch["x"].numpy()[:] += 1
            return batch

    def seen(*callbacks):
        model = Model()
        make_trainer(*callbacks, max_epochs=1).fit(model, datamodule=Data())
        return model.seen

    assert seen(Prefetch()) == seen()
    with pytest.warns(UserWarning, match="not prefetched: Data.on_before_batch_transfer"):
        assert seen(Prefetch(thread=True)) == seen()


def test_a_combined_loader_may_change_a_batch_and_a_tensor_that_appears_twice_moves_twice():
    class Negating(CombinedLoader):
        def __next__(self):
            time.sleep(0.02)
            batch, *indices = super().__next__()
            return {"ids": batch["index"].neg_(), "labels": batch["index"]}, *indices

    class Masking(Model):
        def predict_step(self, batch, batch_idx):
            batch["labels"].fill_(100)
            return batch["ids"]

    predictions = make_trainer(Prefetch()).predict(Masking(), Negating(loader(num_workers=1), "sequential"))
    assert torch.cat(predictions).tolist() == [-index for index in range(12)]


def test_a_tensor_that_appears_twice_moves_twice_from_a_loader_that_is_run_ahead():
    class Masking(Model):
        def predict_step(self, batch, batch_idx):
            batch["labels"].fill_(100)
            return batch["ids"]

    twice = DataLoader(range(4), collate_fn=lambda rows: dict.fromkeys(("ids", "labels"), torch.tensor(rows)))
    callback = Prefetch(thread=True)
    assert torch.cat(make_trainer(callback).predict(Masking(), twice)).tolist() == [0, 1, 2, 3]
    assert callback.stats().batches == 4


def test_a_hook_may_move_batches_of_its_own_through_the_strategy():
    class Probing(Model):
        def on_train_epoch_end(self):
            self.probed = []
            for batch in self.trainer.train_dataloader:
                time.sleep(0.02)
                batch["index"].neg_()
                self.probed += self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)["index"].tolist()

    model = Probing()
    make_trainer(Prefetch(), max_epochs=1).fit(model, loader(num_workers=1, persistent_workers=True))
    assert model.probed == [-index for index in range(12)]


def test_the_users_own_patches_of_the_strategy_are_called_and_kept():
    calls, trainer = [], make_trainer(Prefetch(), max_epochs=1)
    move = trainer.strategy.batch_to_device
    patches = {
        "process_dataloader": lambda given: calls.append("loader") or given,
        "batch_to_device": lambda batch, **kwargs: calls.append(batch["x"].device.type) or move(batch, **kwargs),
    }
    vars(trainer.strategy).update(patches)
    with pytest.warns(UserWarning, match="batch_to_device moves them itself"):
        trainer.fit(Model(), loader(4))
    assert calls == ["loader", "cpu", "cpu"] and patches.items() <= vars(trainer.strategy).items()


def test_batches_move_by_lightnings_rules_and_registered_types_are_entered():
    @dataclasses.dataclass
    class Padded:
        tokens: torch.Tensor
        lengths: torch.Tensor = dataclasses.field(init=False, default=torch.ones(1))

    @register
    class Box:
        def __init__(self):
            self.content, self.index = torch.ones(1), torch.ones(1)

    class Looking(Model):
        def predict_step(self, batch, batch_idx):
            batch["notes"].append(1)
            tensors = batch["padded"].tokens, batch["padded"].lengths, batch["box"].content, batch["box"].index
            return len(batch["notes"]), [(one.is_cpu, one.dtype) for one in tensors]

    batch = {"padded": Padded(torch.ones(1)), "box": Box(), "notes": []}
    prefetch = Prefetch(dtype={"tokens": torch.half}, skip_keys="index")
    expected = [(False, torch.half), (True, torch.float), (False, torch.float), (True, torch.float)]
    assert make_trainer(prefetch).predict(Looking(), iter([batch] * 2)) == [(1, expected)] * 2


def test_an_own_to_is_called_once_and_any_sequence_is_entered():
    class Own:
        calls = 0

        def to(self, device):
            self.calls += 1
            return self

    class Looking(Model):
        def predict_step(self, batch, batch_idx):
            return batch["own"].calls, batch["rows"][0].device

    batches = ({"own": Own(), "rows": collections.UserList([torch.ones(1)])} for _ in range(1))
    assert make_trainer(Prefetch()).predict(Looking(), batches) == [(1, DEVICE)]


@pytest.mark.parametrize("thread", [None, True])
@pytest.mark.parametrize("sized", [True, False])
def test_checkpoints_hold_a_loaders_state_as_of_their_step(tmp_path, sized, thread):
    class Resumable:
        position = 0

        def __iter__(self):
            for batch in list(loader())[self.position :]:
                self.position += 1
                yield batch
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    kind = type("Sized", (Resumable,), {"__len__": lambda self: 6}) if sized else Resumable

    def run(name, *callbacks):
        saver = pl.callbacks.ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer, resumed = make_trainer(*callbacks, saver, enable_checkpointing=True, max_steps=9), Model()
        trainer.fit(Model(), kind())
        trainer.save_checkpoint(tmp_path / name / "stopped.ckpt")
        make_trainer(*callbacks).fit(resumed, kind(), ckpt_path=tmp_path / name / "step=2.ckpt")
        paths = sorted((tmp_path / name).iterdir())
        return [torch.load(path)["loops"]["fit_loop"]["state_dict"] for path in paths], resumed.seen

    assert run("prefetched", Prefetch(depth=3, thread=thread)) == run("plain")


@pytest.mark.parametrize("thread", [None, True])
def test_a_combined_loader_of_the_users_gives_a_later_run_its_own_state(tmp_path, thread):
    class Counting:
        position = 0

        def __iter__(self):
            while True:
                self.position += 1
                yield next(iter(loader()))

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            pytest.fail("nothing is resumed")

    def saved_state(trainer):
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return torch.load(tmp_path / "run.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    combined = CombinedLoader([Counting()])
    trainers = [
        make_trainer(*callbacks, limit_train_batches=2, max_epochs=1) for callbacks in ([Prefetch(thread=thread)], [])
    ]
    for trainer in trainers:
        trainer.fit(Model(), combined)
    assert saved_state(trainers[1]) == [{"position": 4}]


@pytest.mark.parametrize("make", [loader, lambda: iter(loader())], ids=["sized", "unsized"])
def test_dtype_and_skip_keys_reach_every_step(make):
    class Looking(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"hooked": True}

        def step(self, batch):
            self.seen.append(
                (batch["x"].dtype, batch["x"].device, batch["y"].dtype, batch["index"].is_cpu, batch["hooked"])
            )
            return self.layer(batch["x"].float()).sum()

    model = Looking()
    trainer = make_trainer(Prefetch(dtype={"x": torch.half}, skip_keys="index"), max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(model, make(), make())
    trainer.test(model, make(), verbose=False)
    assert model.seen == [(torch.half, DEVICE, torch.float, True, True)] * 18
    assert "batch_to_device" not in vars(trainer.strategy)


def test_workers_get_the_hand_off_in_every_loop():
    train, other = loader(4, num_workers=1), loader(2, num_workers=1)
    trainer, before = make_trainer(Prefetch(), num_sanity_val_steps=0), handoff.batches_received
    trainer.fit(Model(), train, other)
    trainer.predict(Model(), other)
    assert handoff.batches_received - before == 2 * (2 + 1) + 1
    assert train.collate_fn is other.collate_fn is default_collate


def test_a_collate_fn_that_is_set_during_a_fit_stays():
    class Switching(Model):
        def on_train_epoch_end(self):
            train.collate_fn = list

    train = loader(4, num_workers=1)
    make_trainer(Prefetch(), max_epochs=1).fit(Switching(), train)
    assert train.collate_fn is list


def test_fabrics_loaders_are_prefetched_with_the_hand_off():
    fabric, before = Fabric(accelerator="cpu"), handoff.batches_received
    batches = prefetch(fabric.setup_dataloaders(loader(4, num_workers=1), move_to_device=False), DEVICE)
    assert [(batch["index"].tolist(), batch["x"].device) for batch in batches] == [([0, 1], DEVICE), ([2, 3], DEVICE)]
    assert handoff.batches_received - before == len(batches) == 2


@ONLY_ON_SIM
def test_fabric_is_refused_the_simulator():
    with pytest.raises(TypeError, match="not Fabric"):
        Fabric(accelerator=SimAccelerator())


def test_the_writer_gets_final_values_with_their_indices():
    expected = make_trainer().predict(Model(), loader())
    written = []
    writer = PredictionWriter(lambda prediction, *where: written.append((prediction["y"].tolist(), *where)))
    trainer = make_trainer(Prefetch(), writer)
    for _ in range(2):
        written.clear()
        trainer.predict(Model(), [loader(), iter(loader(2))], return_predictions=False)
        assert written[:-1] == [
            (batch["y"].tolist(), batch["index"].tolist(), i, 0) for i, batch in enumerate(expected)
        ]
        assert written[-1] == (expected[0]["y"].tolist(), None, 0, 1)


def test_the_writer_sees_a_reused_output_as_it_was_and_the_loop_does_not_wait():
    class Reusing(Model):
        def on_predict_start(self):
            self.output, self.waits = torch.zeros(4, device=self.device), []

        def predict_step(self, batch, batch_idx):
            self.waits.append(sim.counters()["host_waits"])
            return self.output.add_(1)

    written, model = [], Reusing()
    writer = PredictionWriter(lambda prediction, *_: written.append(prediction), depth=8, dtype=torch.float16)
    make_trainer(Prefetch(), writer).predict(model, loader(), return_predictions=False)
    assert [(tensor.dtype, tensor[0].item()) for tensor in written] == [(torch.float16, n) for n in range(1, 7)]
    assert len(set(model.waits)) == 1


def test_an_error_in_write_is_raised_by_predict():
    def write(prediction, batch_indices, batch_idx, dataloader_idx):
        if batch_idx == 5:
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        make_trainer(PredictionWriter(write)).predict(Model(), loader())


def test_predictions_are_written_when_a_later_step_fails():
    class Failing(Model):
        def predict_step(self, batch, batch_idx):
            return batch["index"] * (1 // (3 - batch_idx) + 1)

    written = []
    with pytest.raises(ZeroDivisionError):
        make_trainer(PredictionWriter(lambda *arguments: written.append(arguments[2]))).predict(Failing(), loader())
    assert written == [0, 1, 2]


@ONLY_ON_SIM
def test_the_classes_can_be_pickled_for_a_spawned_process():
    objects = [Prefetch(), PredictionWriter(print), SimAccelerator()]
    assert list(map(type, pickle.loads(pickle.dumps(objects)))) == list(map(type, objects))


@ONLY_ON_SIM
def test_bad_arguments():
    with pytest.raises(ValueError, match="depth must be at least 1"):
        Prefetch(depth=0)
    with pytest.raises(ValueError, match="floating-point"):
        Prefetch(dtype=torch.int8)
    with pytest.raises(TypeError, match="write must be callable"):
        PredictionWriter("predictions.pt")
    with pytest.raises(ValueError, match="distinct indices"):
        make_trainer(devices=[1, 1])


@pytest.mark.parametrize(("devices", "index"), [("auto", 0), (1, 0), ([2], 2), ("3,", 3)])
def test_the_accelerator_selects_the_device(devices, index):
    assert make_trainer(devices=devices).strategy.root_device == torch.device(TYPE, index)


def test_each_rank_of_ddp_has_its_own_shard(tmp_path, run_python):
    run_python(Path(__file__).parent / "programs" / "lightning_ddp.py", tmp_path)
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        sampler = DistributedSampler(range(16), num_replicas=2, rank=rank)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert report["trained"][epoch] == list(sampler)
        assert report["written"] == [[index, index] for index in range(rank, 16, 2)]
        assert report["contexts"] == [rank]
        assert "torchferry.lightning.Prefetch()" in report["error"]
        assert report["self_sharded"] == list(range(rank, 16, 2))
