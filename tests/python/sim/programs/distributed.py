"""Two ranks on gloo, each on its own device. Run by test_sim_process.py with a path for the rendezvous."""

import os
import sys

import torch
import torch.distributed as dist

from torchferry import sim

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
child = os.fork()
rank = int(child == 0)
sim.enable(devices=2)
torch.sim.set_device(rank)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)

mine = torch.tensor([rank + 1.0]).to("sim", non_blocking=True)
gathered = [torch.empty(1, device="sim") for _ in range(2)]
dist.all_gather(gathered, mine)
assert torch.cat(gathered).tolist() == [1, 2]
flat = torch.empty(2, device="sim")
dist.all_gather_into_tensor(flat, mine)
assert flat.tolist() == [1, 2]
theirs = torch.empty(1, device="sim")
for request in [dist.isend(mine, 1 - rank), dist.irecv(theirs, 1 - rank)]:
    request.wait()
assert theirs.item() == 2 - rank
dist.reduce_scatter_tensor(theirs, flat)
assert theirs.item() == 2 * (rank + 1)
[total] = dist.all_reduce(mine, async_op=True).get_future().wait()
assert (total.device, total.item()) == (mine.device, 3)
names = [None, None]
dist.all_gather_object(names, f"rank {rank}")
assert names == ["rank 0", "rank 1"]
dist.barrier()

torch.manual_seed(0)
reference, inputs = torch.nn.Linear(3, 2), torch.randn(2, 4, 3)
model = torch.nn.Linear(3, 2, device="sim")
if rank == 0:
    model.load_state_dict(reference.state_dict())
wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank], find_unused_parameters=True)
for _ in range(3):
    wrapped(inputs[rank]).square().mean().backward()
    reference(inputs).square().mean().backward()
torch.testing.assert_close(model.weight.grad.cpu(), reference.weight.grad)
assert sim.contexts() == [rank], sim.contexts()
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
