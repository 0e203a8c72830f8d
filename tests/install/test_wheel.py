"""The binaries of `make wheel`, once it is installed."""

import re
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile

import torchferry

LIBRARIES = sorted(Path(torchferry.__file__).parent.glob("_binaries/*/*.so"))
each_library = pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: f"{path.parent.name}/{path.name}")


def newest_versions(library):
    """The newest version that `library` needs of each system interface, such as {"GLIBC": (2, 28)}."""
    newest = {}
    with library.open("rb") as file:
        for _, versions in ELFFile(file).get_section_by_name(".gnu.version_r").iter_versions():
            for version in versions:
                if match := re.fullmatch(r"(GLIBC|GLIBCXX|CXXABI|GCC)_([\d.]+)", version.name):
                    newest[match[1]] = max(newest.get(match[1], ()), tuple(map(int, match[2].split("."))))
    return newest


def test_each_torch_has_all_its_libraries():
    folders = {library.parent for library in LIBRARIES}
    assert Path(torchferry._C.__file__).parent in folders
    for folder in folders:
        names = {path.name.split(".")[0] for path in folder.iterdir()}
        assert names == {"_C", "_sim", "libferry_cuda", "libferry_model"}


@each_library
def test_it_needs_no_newer_system_than_torch(library):
    allowed = newest_versions(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    needed = newest_versions(library)
    assert "GLIBC" in needed
    assert {name: version for name, version in needed.items() if version > allowed[name]} == {}


@each_library
def test_each_standard_function_that_it_needs_has_a_version(library):
    """One without would pass the test above, and still be missing on an old system."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        symbols, versions = (elf.get_section_by_name(name).iter_symbols() for name in (".dynsym", ".gnu.version"))
        standard = {
            symbol.name: version["ndx"]
            for symbol, version in zip(symbols, versions, strict=True)
            if symbol["st_shndx"] == "SHN_UNDEF" and re.match(r"_Z(N[KOR]*|T[IVST]N?)?St|__cxa_", symbol.name)
        }
    assert standard
    assert [name for name, version in standard.items() if version in ("VER_NDX_LOCAL", "VER_NDX_GLOBAL")] == []


@each_library
def test_it_looks_for_libraries_only_beside_itself(library):
    with library.open("rb") as file:
        tags = list(ELFFile(file).get_section_by_name(".dynamic").iter_tags())
    assert [getattr(tag, "runpath", None) or tag.rpath for tag in tags if tag["d_tag"].endswith("PATH")] == ["$ORIGIN"]
