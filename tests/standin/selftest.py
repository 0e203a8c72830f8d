"""Checks the stand-in under the installed torch: python tests/standin/run.py tests/standin/selftest.py

It needs neither torchferry nor pytest, so it is the first thing to run with a new build of torch.
"""

import ctypes
import os
import resource
import signal
import threading
import time
import unittest

import standin
import torch

DEVICE = torch.device("cuda:1")


def uploaded(*shape, dtype=torch.float32):
    values = (torch.rand(shape) * 100).to(dtype)
    return values, values.to(DEVICE)


class StandinTest(unittest.TestCase):
    def setUp(self):
        torch.cuda.set_device(DEVICE)
        standin.schedule("late")

    def assert_equal(self, tensor, values):
        self.assertTrue(torch.equal(tensor.cpu(), values))

    def test_the_device_says_that_it_is_not_real(self):
        self.assertEqual(torch.cuda.get_device_name(DEVICE), "standin (no GPU)")

    def test_setting_a_device_creates_its_context(self):
        self.assertFalse(torch._C._cuda_hasPrimaryContext(3))
        torch.cuda.set_device(3)
        self.assertTrue(torch._C._cuda_hasPrimaryContext(3))

    def test_a_download_lands_only_when_it_is_waited_for(self):
        values, resident = uploaded(100)
        result = resident.to("cpu", non_blocking=True)
        self.assertFalse(torch.equal(result, values))
        torch.cuda.current_stream().synchronize()
        self.assert_equal(result, values)

    def test_a_pageable_source_is_read_at_the_call_and_a_pinned_one_later(self):
        sources = [torch.ones(10), torch.ones(10).pin_memory()]
        early, late = (source.to(DEVICE, non_blocking=True) for source in sources)
        for source in sources:
            source.fill_(2)
        self.assert_equal(early, torch.ones(10))
        self.assert_equal(late, torch.full((10,), 2.0))

    def test_only_an_event_orders_two_streams(self):
        values, side = torch.rand(100), torch.cuda.Stream()
        with torch.cuda.stream(side):
            resident = values.to(DEVICE, non_blocking=True)
        self.assertFalse(torch.equal(resident.cpu(), values))
        torch.cuda.current_stream().wait_stream(side)
        self.assert_equal(resident, values)

    def test_polling_gets_work_done(self):
        _, resident = uploaded(4)
        resident.clone()
        event = torch.cuda.current_stream().record_event()
        self.assertFalse(event.query())
        self.assertTrue(any(event.query() for _ in range(20)))

    def test_the_other_schedules_copy_at_once_or_never(self):
        for name, copies in (("eager", True), ("host-only", False)):
            values, resident = uploaded(100)
            standin.schedule(name)
            self.assertEqual(torch.equal(resident.to("cpu", non_blocking=True), values), copies)

    def test_a_stall_outlasts_polls_and_other_threads_but_not_a_wait_of_its_own(self):
        stream = torch.cuda.Stream()
        stall = standin.Stall(stream)
        waiter = threading.Thread(target=stream.synchronize)
        waiter.start()
        waiter.join(0.1)
        self.assertTrue(waiter.is_alive())
        self.assertFalse(any(stream.query() for _ in range(20)))
        self.assertTrue(stall.end())
        waiter.join()

        stall = standin.Stall(stream)
        stream.synchronize()
        self.assertFalse(stall.end())

    def test_sleep_takes_a_nanosecond_a_cycle(self):
        start = time.monotonic()
        torch.cuda._sleep(50_000_000)
        torch.cuda.synchronize()
        self.assertGreaterEqual(time.monotonic() - start, 0.05)

    def test_foreach_copy_is_a_few_kernels(self):
        for dtype in (torch.uint8, torch.int16, torch.float32, torch.int64, torch.bfloat16):
            values, sources = zip(*(uploaded(size, dtype=dtype) for size in (150_000, *range(1, 500))), strict=True)
            targets = [torch.empty_like(source) for source in sources]
            before = standin.counters()
            torch._foreach_copy_(targets, sources)
            self.assertIn(standin.counters()["kernels"] - before["kernels"], range(1, 10))
            self.assertEqual(standin.counters()["d2d"], before["d2d"])
            self.assert_equal(torch.cat([target.cpu() for target in targets]), torch.cat(values))

    def test_split_with_sizes_copy(self):
        values, resident = uploaded(3, 1000)
        sizes = [1, 900, 99]
        pieces = [torch.empty(3, size, device=DEVICE) for size in sizes]
        torch.split_with_sizes_copy(resident, sizes, dim=1, out=pieces)
        self.assert_equal(torch.cat([piece.cpu() for piece in pieces], dim=1), values)

    def test_the_cast_to_bfloat16_rounds_as_the_cpu_does(self):
        values, resident = uploaded(300_000)
        self.assert_equal(resident.bfloat16(), values.bfloat16())

    def test_any_other_kernel_is_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "stand-in runtime does not support"):
            uploaded(4)[1].sin()

    def test_memory_runs_out(self):
        with self.assertRaises(torch.OutOfMemoryError):
            torch.empty(17 << 30, dtype=torch.uint8, device=DEVICE)

    def test_the_host_cannot_read_device_memory(self):
        address = uploaded(4)[1].data_ptr()
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(address, 4)
            os._exit(0)
        self.assertEqual(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), -signal.SIGSEGV)


if __name__ == "__main__":
    unittest.main()
