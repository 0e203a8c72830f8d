"""Prints the devices with a context after each kind of transfer, in a process whose current device stays 0."""

import json
import sys

import torch
from backends import BACKENDS
from batches import cloned, make, pinned
from test_offloading import BUDGET, Model

import torchferry as ferry

backend, device = BACKENDS[sys.argv[1]](), torch.device(sys.argv[2])
report = {"import": backend.contexts()}

resident = ferry.to(make(), device)
report["upload"] = backend.contexts()

with backend.module.device(device):
    sources = pinned(make())
for non_blocking in (None, False):
    ferry.to(sources, device, non_blocking=non_blocking)
report["pinned upload"] = backend.contexts()

ferry.to(resident, "cpu")
report["download"] = backend.contexts()

ferry.to_async(ferry.to_async(make(), device).result(), "cpu").result()
report["to_async"] = backend.contexts()

with ferry.Sink(lambda moved: None) as sink:
    for batch in ferry.prefetch((pinned(make()) for _ in range(3)), device, thread=True):
        sink.put(batch)
report["prefetch and Sink"] = backend.contexts()

loader = torch.utils.data.DataLoader([make()] * 4, None, num_workers=1, multiprocessing_context="fork")
for source in ([make(), sources, make()], loader):
    list(ferry.prefetch(source, device))
report["copying ahead"] = backend.contexts()

with torch.no_grad():
    model = ferry.offload(Model(read=cloned), device, budget=BUDGET)
    model()
    ferry.restore(model)
report["offload"] = backend.contexts()

ferry.set_staging_limit(1 << 20)
report["set_staging_limit"] = backend.contexts()

report["current device"] = backend.module.current_device()
print(json.dumps(report))
