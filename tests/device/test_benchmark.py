import json
import subprocess
import sys

KINDS = {"sim": "simulated", "standin": "stand-in", "gpu": "real"}

# None in sys.modules makes an import fail, as if the package were not installed.
WITH_TORCH_ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["accelerate", "lightning", "lightning_fabric", "tensordict"]))
runpy.run_module("torchferry", run_name="__main__")
"""


def test_the_benchmark_needs_no_peer_and_knows_whether_the_device_is_real(pytestconfig, device):
    arguments = ["bench", "--quick", "--json", f"--device={device.type}", "tokens", "prefetch", "offload"]
    run = subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE, *arguments], stdout=subprocess.PIPE, check=True)
    report = json.loads(run.stdout)
    kind = KINDS[pytestconfig.getoption("backend")]
    assert report["machine"]["kind"] == kind
    rows = [row for result in report["results"] for row in result["rows"] if row["role"] != "limit"]
    assert {row["values"] for row in rows} == {"right"}
    assert {row["arrived"] is None for row in rows} == {kind == "stand-in"}
    assert {row["modelled"] is None for row in rows} == {kind != "simulated"}
