"""Runs accelerate's loaders on two ranks, without and with prefetching, and saves what each rank saw."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset

import torchferry as ferry
from torchferry._adapters.accelerate import ACCELERATE


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(29))


def steps(accelerator, loader):
    for batch in loader:
        with accelerator.accumulate():
            yield batch.tolist(), accelerator.gather_for_metrics(batch).tolist(), accelerator.sync_gradients


def run(dispatch, split, stateful, streamed):
    torch.manual_seed(0)
    config = DataLoaderConfiguration(split, dispatch, use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=config)
    # Older releases of accelerate fail by themselves on a stateful loader with workers.
    workers = int(dispatch == stateful and not (stateful and ACCELERATE.is_older_than("1.15")))
    given = DataLoader(Stream(), 2) if streamed else DataLoader(range(29), 2, shuffle=True, num_workers=workers)
    loader = accelerator.prepare(given)
    seen = [list(steps(accelerator, loader)), list(itertools.islice(steps(accelerator, loader), 4))]
    if stateful:
        loader.load_state_dict(loader.state_dict())
    return [*seen, list(steps(accelerator, loader if stateful else skip_first_batches(loader, 4)))]


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    cases = list(itertools.product([False, True], repeat=4))
    plain = [run(*case) for case in cases]
    ferry.compat.install(prefetch=3)
    report = {"plain": plain, "prefetched": [run(*case) for case in cases]}
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
