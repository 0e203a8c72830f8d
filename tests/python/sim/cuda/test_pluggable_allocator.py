"""The engine under an allocator whose `record_stream` does nothing, as RMM's does."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cuda

ALLOCATOR = r"""
#include <cstddef>
#include <map>
#include <mutex>

extern "C" int cudaMalloc(void**, size_t);

static std::mutex mutex;
static std::multimap<std::pair<void*, size_t>, void*> freed;  // by stream and size

extern "C" void* pool_allocate(size_t bytes, int, void* stream) {
  std::scoped_lock lock(mutex);
  void* memory = nullptr;
  if (auto block = freed.extract({stream, bytes})) return block.mapped();
  if (bytes > 0) cudaMalloc(&memory, bytes);
  return memory;
}

extern "C" void pool_free(void* memory, size_t bytes, int, void* stream) {
  std::scoped_lock lock(mutex);
  if (memory != nullptr) freed.emplace(std::pair(stream, bytes), memory);
}

extern "C" size_t pool_freed_blocks() {
  std::scoped_lock lock(mutex);
  return freed.size();
}
"""

PROGRAM = """
import ctypes, sys, time, torch
import torchferry as ferry
from torchferry.sim._testing import busy

allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "pool_allocate", "pool_free")
torch.cuda.memory.change_current_allocator(allocator)
batches = [[torch.full((size,), float(step)) for size in (300_000, 70_000, 9)] for step in range(6)]


def on_a_second_stream(batch):
    transfer = ferry.to_async(batch, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        transfer.result()
    return transfer.result()


for uploads in (
    (ferry.to(batch, "cuda") for batch in batches),
    (ferry.to(batch, "cuda", packed=True) for batch in batches),
    map(on_a_second_stream, batches),
    ferry.prefetch(batches, "cuda"),
):
    reads = [[tensor.to("cpu", non_blocking=True) for tensor in batch] for batch in uploads]
    torch.cuda.synchronize()
    assert [[tensor[-1].item() for tensor in read] for read in reads] == [[step] * 3 for step in range(6)]

model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
expected = model(torch.ones(64))
for _ in range(2):
    output = ferry.offload(model, "cuda", budget="40KiB")(torch.ones(64))
    ferry.restore(model)
torch.testing.assert_close(output.cpu(), expected)


def gradient(context):
    y = x = torch.linspace(0, 1, 100_000).cuda().requires_grad_()
    with context:
        for _ in range(6):
            y = (y + 1).sin()
    return torch.autograd.grad(y.sum(), x)


for budget in (None, 0):
    torch.testing.assert_close(gradient(ferry.offload_activations(budget=budget)), gradient(torch.enable_grad()))

# Activations are freed only when the device has caught up, so the host must not run far ahead of it.
large, before = torch.ones(6 << 20, device="cuda", requires_grad=True), ferry.stats().host_waits
with busy("cuda", may_wait=True), ferry.offload_activations(budget=0):
    for _ in range(5):
        large = (large + 1).sin()
assert ferry.stats().host_waits > before

# A result's memory goes back to the pool without any further call.
freed_blocks = ctypes.CDLL(sys.argv[1]).pool_freed_blocks
result = ferry.to(torch.ones(1_234_567), "cuda")
time.sleep(0.2)
before = freed_blocks()
del result
while freed_blocks() == before:
    time.sleep(0.01)
"""


def test_no_upload_relies_on_record_stream(tmp_path):
    library, program = tmp_path / "pool.so", tmp_path / "program.py"
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(compiler, input=ALLOCATOR, text=True, check=True)
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "torchferry", "check", "--cuda", program, library]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert finished.returncode == 0, finished.stderr
