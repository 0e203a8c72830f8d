"""The `check()` block, what it tolerates, and its summary of slow copies."""

import faulthandler
import inspect
import pickle
import signal
import sys
import threading

import pytest
import torch

from torchferry import sim


def download():
    return torch.ones(4, device="sim").to("cpu", non_blocking=True)


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_the_report_has_the_tensor_the_source_lines_and_the_fix():
    with pytest.raises(sim.RaceError) as caught, sim.check():
        for _ in range(3):
            download().sum()
    text = str(pickle.loads(pickle.dumps(caught.value)))
    for part in ("1 transfer race", "shape (4,), torch.float32, 3 times", "download().sum()", "fix: synchronize"):
        assert part in text


def test_races_that_one_wait_would_prevent_are_reported_once():
    with pytest.raises(sim.RaceError) as caught, sim.check():
        with torch.Stream():
            first = torch.ones(4, device="sim")
            second = torch.ones(4, device="sim")
        first.neg()
        second.neg()
        with torch.Stream():
            third = torch.ones(4, device="sim")
        third.neg()
    text = str(caught.value)
    assert len(caught.value.races) == 3
    assert text.startswith("2 transfer races found") and text.count("missing-wait:") == 2
    assert f"then {caught.value.races[1].second.frame}" in text.partition("same cause:")[2]


@pytest.mark.parametrize("in_hook", [False, True])
def test_a_race_in_a_backward_pass_names_the_call(in_hook):
    weight, side = torch.ones(4, device="sim", requires_grad=True), torch.Stream()
    x, seed = torch.ones(4, device="sim"), torch.ones(4, device="sim")
    y = weight + 1 if in_hook else weight * x
    if in_hook:
        y.register_hook(lambda gradient: gradient * x)
    torch.sim.synchronize()
    with pytest.raises(sim.RaceError) as caught, sim.check():
        with side:
            x.data.zero_()
        line = next_line()
        y.backward(seed)
    [race] = caught.value.races
    assert (__file__, line) in [frame[:2] for frame in race.second.stack]
    assert "y.backward(seed)" in str(race)


def test_a_source_that_cuda_would_make_contiguous_is_read_at_the_call():
    source = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last).pin_memory()
    with sim.check():
        moved = source.to("sim", torch.half, non_blocking=True)
        source.zero_()
    assert moved.cpu().all()


def test_an_error_that_follows_a_race_becomes_its_cause():
    with pytest.raises(sim.RaceError) as caught, sim.check():
        int(download()[0])
    assert isinstance(caught.value.__cause__, ValueError | RuntimeError)
    with pytest.raises(KeyError), sim.check():
        raise KeyError


def test_an_inner_block_answers_for_its_races_and_sees_earlier_copies():
    with sim.check() as outer:
        y = download()
        with pytest.raises(sim.RaceError), sim.check():
            y.sum()
    assert outer.races == []


@pytest.mark.ferry_races
def test_nothing_is_protected_or_remembered_after_the_block():
    with sim.check():
        y = download()
    assert y.isnan().all()
    with sim.check() as report:
        y.sum()
    assert report.races == []


def test_it_survives_libraries_that_replace_signal_handlers():
    was_enabled = faulthandler.is_enabled()
    with pytest.raises(sim.RaceError) as caught, sim.check():
        first, second = download(), download()
        faulthandler.disable()
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        signal.signal(signal.SIGTRAP, signal.SIG_DFL)
        first.sum()
        faulthandler.enable(sys.__stderr__)
        second.sum()
    if not was_enabled:
        faulthandler.disable()
    assert len(caught.value.races) == 2


@pytest.mark.parametrize("size", [1, 100, 1024, 1500, 70000])
def test_one_half_of_a_buffer_is_free_while_the_other_is_in_flight(size):
    halves, sums = torch.zeros(2, size).pin_memory(), []
    with sim.check():
        for step in range(4):
            mine, other = halves[step % 2], halves[1 - step % 2]
            other.copy_(torch.ones(size, device="sim"), non_blocking=True)
            mine.fill_(7)
            mine.numpy()[:] = torch.full((size,), float(step)).numpy()
            sums.append(mine.to("sim", non_blocking=True).sum())
            assert mine.sum() == step * size  # A source may be read.
            torch.sim.synchronize()
            assert other.sum() == size
    assert [total.item() for total in sums] == [step * size for step in range(4)]


def test_threads_fill_one_page_piece_by_piece():
    page, results = torch.zeros(4, 32, 8).pin_memory(), {}

    def fill(row):
        for piece in range(32):
            page[row, piece].fill_(row * 32 + piece)
            results[row * 32 + piece] = page[row, piece].to("sim", non_blocking=True)

    with sim.check():
        threads = [threading.Thread(target=fill, args=(row,)) for row in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [results[n].tolist() for n in range(128)] == [[n] * 8 for n in range(128)]


def test_streams_may_read_the_same_tensor():
    x = torch.ones(4).to("sim")
    with sim.check() as report:
        for _ in range(2):
            with torch.Stream():
                x.sum()
    assert report.races == []


def test_slow_copies_are_summed_by_line():
    small, large = torch.ones(4).pin_memory(), torch.ones(1 << 16)
    with sim.check() as report:
        line = next_line()
        [small.to("sim", torch.half, non_blocking=True) for _ in range(10)]
        [large.to("sim", non_blocking=True) for _ in range(3)]
        small.to("sim")
        [small.to("sim", non_blocking=True).neg() for _ in range(10)]
    found = [(slow.kind, slow.frame.line - line, slow.count, slow.bytes) for slow in report.slow]
    assert found == [("small-copies", 0, 10, 160), ("pageable-copy", 1, 3, 3 << 18), ("blocking-copy", 2, 1, 16)]
    assert f"10 copies            160 bytes  {__file__}:{line} " in str(report)
