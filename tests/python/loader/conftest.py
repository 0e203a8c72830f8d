import gc

import pytest
from loader_support import end_workers, mapped_segments
from support import eventually


@pytest.fixture(autouse=True)
def no_segment_is_left():
    yield
    end_workers()
    eventually(lambda: not mapped_segments() or gc.collect() < 0)
