import torch
from batches import Reader, assert_arrived, both_layouts, every_size, make, overwrite, placed

import torchferry as ferry


@every_size
@both_layouts
def test_a_copy_follows_the_sources_queued_work_and_the_host_does_not_wait(machine, device, peer, kind, packed):
    values = make(kind)
    resident, newer = placed(make(kind), peer), placed(values, peer)
    machine.warm_up(lambda: ferry.to(resident, device, packed=packed))
    with machine.busy(peer):
        overwrite(resident, newer)
        moved = ferry.to(resident, device, packed=packed, non_blocking=False)
    assert_arrived(moved, values, device)


@every_size
def test_sources_may_be_overwritten_while_the_target_is_busy(machine, device, peer, kind):
    values = make(kind)
    resident, newer = placed(values, peer), placed(make(kind), peer)
    machine.warm_up(lambda: ferry.to(resident, device))
    with machine.busy():
        moved = ferry.to(resident, device)
        overwrite(resident, newer)
    machine.current_stream(peer).synchronize()
    assert_arrived(moved, values, device)


@every_size
def test_an_async_copy_is_ordered_on_the_stream_that_takes_it(machine, device, peer, kind):
    values = make(kind)
    resident = placed(values, peer)
    with machine.busy():
        transfer = ferry.to_async(resident, device)
        with machine.on_new_stream():
            reader = Reader(transfer.result())
    reader.assert_saw(values)


def test_a_batch_from_everywhere_is_gathered(device, peer):
    values = [make(), make(), make()]
    batch = values[0] + placed(values[1], peer) + placed(values[2], device)
    expected = [tensor for part in values for tensor in part]
    for target in (device, peer, torch.device("cpu")):
        assert_arrived(ferry.to(batch, target), expected, target)
