import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.subprocess


@pytest.mark.parametrize("program", ["lifecycle.py", "distributed.py"])
def test_program_passes_in_a_process_of_its_own(program, tmp_path):
    command = [sys.executable, Path(__file__).parent / "programs" / program, tmp_path / "rendezvous"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
