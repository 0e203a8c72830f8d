import gc
import os

import pytest
from helpers import eventually
from loader_support import end_workers, mapped_segments

# A worker must not collect the dead loaders of earlier tests. Pytest imports a module to report their finalizers'
# errors, and on Python 3.11 that breaks any import which the collection has interrupted.
os.register_at_fork(after_in_child=gc.freeze)


@pytest.fixture(autouse=True)
def no_segment_is_left():
    yield
    end_workers()
    eventually(lambda: not mapped_segments() or gc.collect() < 0)
