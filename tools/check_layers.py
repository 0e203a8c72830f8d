"""Fails if a C++ file includes one from a layer that is built on its own."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
CORE = [
    "core/runtime",
    "core/device",
    "core/memory",
    "core/transfer",
    "core/pipeline",
    "core/handoff",
    "core/weights",
    "core/activations",
]
SIM = ["sim/model", "sim/checker", "sim/backend", "sim/cuda"]
# In each stack, a folder may include itself and the folders before it.
STACKS = [[*CORE, "api"], [*CORE, "python/walk", "python"], [*SIM, "python/sim"]]
# What the walk and both extension modules share.
PYTHON_BASICS = {"python/interpreter.h", "python/private_cpython.h", "python/request.h"}


def layer_of(path: str) -> str | None:
    return max((layer for stack in STACKS for layer in stack if path.startswith(f"{layer}/")), key=len, default=None)


def may_include(file: str, header: str) -> bool:
    if header.startswith("ferry/"):  # the public headers
        return True
    if header in PYTHON_BASICS:
        return file.startswith("python/")
    own, other = layer_of(file), layer_of(header)
    return any(own in stack and other in stack[: stack.index(own) + 1] for stack in STACKS)


def main() -> None:
    faults = [
        f"src/{file} includes {header}, which is not in its layer or one below it"
        for file in sorted(
            str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.*") if path.suffix in (".h", ".cpp")
        )
        for header in re.findall(r'^#include "(.+)"', (SOURCE / file).read_text(), re.M)
        if not may_include(file, header)
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
