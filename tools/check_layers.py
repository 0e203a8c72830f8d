"""Fails if a file uses a layer that is built on its own, or if Python code outside the adapters reaches into a library.

ruff's SLF001 does the rest of that: it finds the attributes that begin with an underscore.
"""

import ast
import re
import sys
from collections.abc import Iterator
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
    "core/profile",
]
SIM = ["sim/model", "sim/checker", "sim/backend", "sim/cuda"]
# In each stack, a folder may include itself and the folders before it.
STACKS = [[*CORE, "api"], [*CORE, "python/walk", "python"], [*SIM, "python/sim"]]
# What the walk and both extension modules share.
PYTHON_BASICS = {"python/interpreter.h", "python/private_cpython.h", "python/request.h"}

PACKAGE = SOURCE.parent / "python" / "torchferry"
# Each may import itself and those before it, and the extension modules.
PYTHON_LAYERS = ["_support", "_adapters", "sim", "_transfer", "_loading", "_offload", "compat", "lightning", "_tools"]
# The simulator stands in for torch's own back end, and the tools run other libraries as their users do.
MAY_USE_LIBRARIES = ("_adapters", "sim", "_tools")
# What would make behaviour depend on who is calling.
INTROSPECTION = {"currentframe", "_getframe", "f_back", "f_locals", "co_code", "get_referents", "get_referrers"}
PRIVATE_NAME = re.compile(r"_(?!ferry_)[a-z]\w*[a-z]")


def layer_of(path: str) -> str | None:
    return max((layer for stack in STACKS for layer in stack if path.startswith(f"{layer}/")), key=len, default=None)


def may_include(file: str, header: str) -> bool:
    if header.startswith("ferry/"):  # the public headers
        return True
    if header in PYTHON_BASICS:
        return file.startswith("python/")
    own, other = layer_of(file), layer_of(header)
    return any(own in stack and other in stack[: stack.index(own) + 1] for stack in STACKS)


def cpp_faults() -> Iterator[str]:
    for path in sorted(path for path in SOURCE.rglob("*.*") if path.suffix in (".h", ".cpp")):
        file = str(path.relative_to(SOURCE))
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.M):
            if not may_include(file, header):
                yield f"src/{file} includes {header}, which is not in its layer or one below it"


def imported_by(node: ast.AST) -> list[list[str]]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}".split(".") for alias in node.names]
    return [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []


def faults_of(node: ast.AST, layer: str, own_names: set[str]) -> Iterator[str]:
    for package, *parts in imported_by(node):
        if package == "torchferry":
            if parts and parts[0] in PYTHON_LAYERS[PYTHON_LAYERS.index(layer) + 1 :]:
                yield f"imports {parts[0]}, which is a layer above its own"
        elif layer not in MAY_USE_LIBRARIES:
            is_public = package in ("torch", *sys.stdlib_module_names) and not any(part[0] == "_" for part in parts)
            if not is_public:
                yield f"imports {'.'.join([package, *parts])}, which only an adapter may"
    if layer in MAY_USE_LIBRARIES:
        return
    if isinstance(node, ast.Attribute) and node.attr in INTROSPECTION:
        yield f"uses {node.attr}, which only an adapter may"
    text = node.value if isinstance(node, ast.Constant) else None
    if isinstance(text, str) and PRIVATE_NAME.fullmatch(text) and text not in own_names:
        yield f"names {text!r}, which only an adapter may"


def python_faults() -> Iterator[str]:
    for path in sorted(PACKAGE.glob("*/**/*.py")):
        layer, nodes = path.relative_to(PACKAGE).parts[0], list(ast.walk(ast.parse(path.read_text())))
        if layer not in PYTHON_LAYERS:
            yield f"{path.relative_to(SOURCE.parent)} is in no layer"
            continue
        # A file may spell out its own attributes, and the public members of a named tuple.
        own_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)} | {"_fields", "_asdict"}
        for node in nodes:
            for fault in faults_of(node, layer, own_names):
                yield f"{path.relative_to(SOURCE.parent)}:{getattr(node, 'lineno', 0)} {fault}"


if __name__ == "__main__":
    sys.exit("\n".join([*cpp_faults(), *python_faults()]) or None)
