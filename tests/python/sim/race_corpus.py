"""Racy programs, each with its corrected twin: `fixed` adds the one step that the racy one lacks.

The comments `first` and `second` mark the lines that the report must name. They run on sim, or on cuda under --cuda.
"""

import threading

import numpy as np
import pytest
import torch

from torchferry import _sim

DEVICE = _sim.device_type()
MODULE = torch.get_device_module(DEVICE)
CORPUS = {}


def racy(kind, shape=(4, 8), dtype=torch.float32):
    def add(program):
        CORPUS[program.__name__] = (program, kind, shape, dtype)
        return program

    return add


def on_device(*shape):
    return torch.ones(shape or (4, 8), device=DEVICE)


def pinned(*shape):
    return torch.ones(shape or (4, 8)).pin_memory()


def ready_for_any_stream(*shape):
    x = on_device(*shape)
    MODULE.synchronize()
    return x


# The host reads a download too early.


@racy("early-read")
def sum_of_a_download(fixed, folder):
    y = on_device().to("cpu", non_blocking=True)  # first
    if fixed:
        MODULE.synchronize()
    y.sum()  # second


@racy("early-read", shape=(), dtype=torch.int64)
def item_of_a_download(fixed, folder):
    correct = (on_device() > 0).sum().to("cpu", non_blocking=True)  # first
    if fixed:
        torch.accelerator.current_stream().synchronize()
    correct.item()  # second


@racy("early-read")
def numpy_view_taken_before_the_copy(fixed, folder):
    buffer = pinned()
    array = buffer.numpy()
    buffer.copy_(on_device(), non_blocking=True)  # first
    if fixed:
        MODULE.synchronize()
    assert np.mean(array) == 1  # second


@racy("early-read", shape=(64, 1024))
def download_saved_by_a_system_call(fixed, folder):
    y = on_device(64, 1024).to("cpu", non_blocking=True)  # first
    if fixed:
        MODULE.synchronize()
    np.save(folder / "y.npy", y.numpy())  # second


@racy("early-read", shape=(1024, 1024))
def large_download_read_by_several_threads(fixed, folder):
    y = on_device(1024, 1024).to("cpu", non_blocking=True)  # first
    if fixed:
        MODULE.synchronize()
    y * 2  # second


@racy("early-read")
def event_recorded_before_the_copy(fixed, folder):
    x, event = on_device(), torch.Event()
    event.record()
    y = x.to("cpu", non_blocking=True)  # first
    if fixed:
        event.record()
    event.synchronize()
    y.tolist()  # second


@racy("early-read")
def wrong_stream_synchronized(fixed, folder):
    x, side = ready_for_any_stream(), torch.Stream()
    with side:
        y = x.to("cpu", non_blocking=True)  # first
    (side if fixed else torch.accelerator.current_stream()).synchronize()
    y.clone()  # second


@racy("early-read")
def wrong_device_synchronized(fixed, folder):
    y = torch.ones(4, 8, device=f"{DEVICE}:1").to("cpu", non_blocking=True)  # first
    MODULE.synchronize(1 if fixed else None)
    torch.cat([y, y])  # second


@racy("early-read")
def stream_waits_but_the_host_does_not(fixed, folder):
    x, side = ready_for_any_stream(), torch.Stream()
    with side:
        y = x.to("cpu", non_blocking=True)  # first
    torch.accelerator.current_stream().wait_stream(side)
    if fixed:
        x.sum().item()
    y.max()  # second


@racy("early-read")
def event_polled_only_once(fixed, folder):
    y = on_device().to("cpu", non_blocking=True)  # first
    event = torch.accelerator.current_stream().record_event()
    while not event.query() and fixed:
        pass
    y.numpy().copy()  # second


@racy("early-read", shape=(64,))
def read_runs_into_a_row_in_flight(fixed, folder):
    rows = pinned(4, 64)
    rows[2].copy_(on_device(64), non_blocking=True)  # first
    rows[: 2 if fixed else 3].sum()  # second


@racy("early-read")
def download_handed_to_a_writer_thread(fixed, folder):
    def write():
        if fixed:
            event.synchronize()
        torch.save(y, folder / "y.pt")  # second

    y = on_device().to("cpu", non_blocking=True)  # first
    event = torch.accelerator.current_stream().record_event()
    writer = threading.Thread(target=write)
    writer.start()
    writer.join()


@racy("early-read")
def accelerate_send_to_device(fixed, folder):
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    batch = send_to_device({"logits": on_device()}, "cpu", non_blocking=not fixed)  # first
    batch["logits"].argmax(1)  # second


@racy("early-read", shape=(4, 2))
def lightning_prediction_writer(fixed, folder):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return (batch.to(DEVICE) * 2).to("cpu", non_blocking=not fixed)  # first

    class Writer(lightning.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            torch.save(prediction, folder / "prediction.pt")  # second

    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[Writer()], **quiet)
    trainer.predict(Model(), torch.utils.data.DataLoader(torch.ones(12, 2), batch_size=4), return_predictions=False)


# The host writes to pinned memory too early.


@racy("early-write")
def refilled_pinned_buffer(fixed, folder):
    buffer, total, copied = pinned(), on_device(), torch.Event()
    for step in range(3):
        if fixed:
            copied.synchronize()
        buffer.fill_(step)  # second
        total += buffer.to(DEVICE, non_blocking=True)  # first
        copied.record()


@racy("early-write")
def refilled_through_numpy_with_the_same_values(fixed, folder):
    buffer = pinned()
    buffer.to(DEVICE, non_blocking=not fixed)  # first
    buffer.numpy()[:] = 1  # second


@racy("early-write", shape=(100,))
def double_buffer_that_skips_a_wait(fixed, folder):
    halves, copied = pinned(2, 100), [torch.Event(), torch.Event()]
    for step in range(6):
        half = step % 2
        if fixed or step < 5:
            copied[half].synchronize()
        halves[half].copy_(torch.full((100,), step))  # second
        halves[half].to(DEVICE, non_blocking=True)  # first
        copied[half].record()


@racy("early-write", shape=(5000,))
def file_read_into_the_half_in_flight(fixed, folder):
    (folder / "shard").write_bytes(bytes(20000))
    halves = pinned(2, 5000)
    halves[0].to(DEVICE, non_blocking=True)  # first
    with (folder / "shard").open("rb", buffering=0) as file:
        assert file.readinto(halves[1 if fixed else 0].numpy()) == 20000  # second


@racy("early-write", shape=(3000,))
def memcpy_runs_into_the_half_in_flight(fixed, folder):
    buffer = pinned(6000)
    buffer[3000:].to(DEVICE, non_blocking=True)  # first
    count = 3000 if fixed else 3001
    memoryview(buffer.numpy()).cast("B")[: 4 * count] = bytes(4 * count)  # second


@racy("early-write")
def destination_cleared_under_its_download(fixed, folder):
    buffer = pinned()
    buffer.copy_(on_device(), non_blocking=not fixed)  # first
    buffer.zero_()  # second


# A stream does not wait for another.


@racy("missing-wait")
def upload_on_a_side_stream(fixed, folder):
    side = torch.Stream()
    with side:
        x = pinned().to(DEVICE, non_blocking=True)  # first
    if fixed:
        torch.accelerator.current_stream().wait_stream(side)
    x * 2  # second


@racy("missing-wait")
def download_on_a_side_stream(fixed, folder):
    side = torch.Stream()
    y = ready_for_any_stream().relu()  # first
    if fixed:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        y.cpu()  # second


@racy("missing-wait")
def weights_updated_under_a_checkpoint(fixed, folder):
    weights, side = ready_for_any_stream(), torch.Stream()
    with side:
        weights.to("cpu", non_blocking=True)  # first
    if fixed:
        torch.accelerator.current_stream().wait_stream(side)
    weights.sub_(0.1)  # second


@racy("missing-wait")
def chain_of_waits_with_a_link_missing(fixed, folder):
    x, one, two = ready_for_any_stream(), torch.Stream(), torch.Stream()
    with one:
        x.add_(1)  # first
    if fixed:
        two.wait_stream(one)
    torch.accelerator.current_stream().wait_stream(two)
    x.sum()  # second


@racy("missing-wait", shape=(4, 4))
def interleaved_columns(fixed, folder):
    x = ready_for_any_stream()
    with torch.Stream():
        x[:, ::2].fill_(2)  # first
    x[:, 1 if fixed else 2 :: 2].fill_(3)  # second


@racy("missing-wait")
def pinned_bounce_buffer_between_devices(fixed, folder):
    bounce = on_device().to("cpu", non_blocking=True)  # first
    if fixed:
        MODULE.current_stream(1).wait_stream(MODULE.current_stream(0))
    bounce.to(f"{DEVICE}:1", non_blocking=True)  # second


@racy("missing-wait")
def copy_between_devices_of_a_side_streams_result(fixed, folder):
    x, side = ready_for_any_stream(), torch.Stream()
    with side:
        x.neg_()  # first
    if fixed:
        torch.accelerator.current_stream().wait_stream(side)
    x.to(f"{DEVICE}:1")  # second


# Memory is reused too early.


@racy("early-reuse")
def prefetcher_without_record_stream(fixed, folder):
    side, main, total = torch.Stream(), torch.accelerator.current_stream(), on_device()
    for _ in range(8):
        with side:
            batch = pinned().to(DEVICE, non_blocking=True)  # second
        main.wait_stream(side)
        if fixed:
            batch.record_stream(main)
        total += batch  # first


@racy("early-reuse")
def batch_still_needed_by_backward(fixed, folder):
    side, main, weight = torch.Stream(), torch.accelerator.current_stream(), on_device().requires_grad_()
    for _ in range(4):
        with side:
            batch = pinned().to(DEVICE, non_blocking=True)  # second
        main.wait_stream(side)
        if fixed:
            batch.record_stream(main)
        (batch * weight).sum().backward()  # first


@racy("early-reuse")
def offloaded_activation_freed_under_its_download(fixed, folder):
    activation, side = ready_for_any_stream(), torch.Stream()
    with side:
        activation.to("cpu", non_blocking=True)  # first
    if fixed:
        activation.record_stream(side)
    del activation
    torch.zeros(4, 8, device=DEVICE)  # second


@racy("early-reuse")
def side_stream_writes_a_block_of_the_main_stream(fixed, folder):
    x, side = ready_for_any_stream(), torch.Stream()
    total = x.sum()  # first
    del x
    target = torch.empty(4, 8, device=DEVICE)
    if fixed:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        target.copy_(pinned(), non_blocking=True)  # second
    return total
