import sys
import types

import pytest

from torchferry._support.library import Library


@pytest.fixture(autouse=True)
def upstream(monkeypatch):
    module = types.ModuleType("upstream")
    module.__version__, module.Loader = "2.3.1", type("Loader", (), {"_fetch": None})
    monkeypatch.setitem(sys.modules, "upstream", module)


def test_a_missing_name_is_reported_with_its_feature_and_the_release():
    library = Library("upstream", {"fetching": ["upstream:Loader._fetch"], "sharding": ["upstream:Loader._shard"]})
    assert library.offers("fetching", "")
    with pytest.raises(ImportError, match=r"upstream.Loader._shard for sharding, but upstream 2.3.1 has no such"):
        library.require("sharding")
    with pytest.warns(UserWarning, match="_shard.*Nothing is checked."):
        assert not library.offers("sharding", "Nothing is checked.")
    with pytest.raises(ImportError, match=r"object._count for fetching"):
        library.require_attributes("fetching", object(), "_count")


def test_an_older_release_is_refused_by_name():
    Library("upstream", {"fetching": []}, oldest={"fetching": "2.3"}).require("fetching")
    library = Library("upstream", {"fetching": [], "sharding": []}, oldest={"fetching": "2.10"})
    library.require("sharding")
    with pytest.raises(ImportError, match=r"needs upstream 2.10 or newer for fetching, but 2.3.1 is installed"):
        library.require("fetching")


def test_a_development_build_counts_as_its_release():
    sys.modules["upstream"].__version__ = "2.4.0.dev0"
    library = Library("upstream", {})
    assert (library.is_older_than("2.4"), library.is_older_than("2.5")) == (False, True)
