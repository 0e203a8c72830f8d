"""The installed libraries have every name that their adapters list."""

import importlib
import pkgutil

import pytest
import torch

from torchferry import _adapters
from torchferry._support.library import Library

pytestmark = pytest.mark.frameworks


def libraries():
    for module in pkgutil.iter_modules(_adapters.__path__, f"{_adapters.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            yield from (one for one in (value.values() if type(value) is dict else [value]) if type(one) is Library)


NEEDS = {f"{library.package}: {feature}": (library, feature) for library in libraries() for feature in library.needs}


@pytest.mark.filterwarnings("error:torchferry needs")
@pytest.mark.parametrize("need", NEEDS)
def test_the_names_exist(need):
    if "cuda" in need and torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    library, feature = NEEDS[need]
    if library.package == "torch_geometric" and not hasattr(torch.jit, "script"):
        pytest.skip("PyG does not import under this torch")
    if feature in library.oldest and library.is_older_than(library.oldest[feature]):
        pytest.skip("needs a later release")
    assert library.offers(feature, "")
