"""A context takes about 500 MiB of its GPU, so none may appear on a device that the caller did not name."""

import json
import subprocess
import sys
from pathlib import Path


def test_only_the_named_device_gets_a_context(pytestconfig, device, peer):
    program = Path(__file__).with_name("report_contexts.py")
    command = [sys.executable, program, pytestconfig.getoption("backend"), str(device)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report.pop("import") == []
    assert report.pop("current device") == 0
    assert report == {step: [device.index] for step in report}
