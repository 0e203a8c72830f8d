"""Each way to install, into a fresh environment that already has torch, used from outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.timeout(1500)


def run(*command, cwd, succeeds=True):
    # With ccache as CMAKE_CXX_COMPILER_LAUNCHER, one build serves every test. For that, each must name the same
    # compiler, and reach its sources and torch's headers by the same relative paths.
    scratch = next(path for path in [cwd, *cwd.parents] if path.name.startswith("scratch"))
    extra = {"TMPDIR": str(scratch), "CCACHE_BASEDIR": str(scratch), "SKBUILD_BUILD_DIR": "build", "PYTHONPATH": ""}
    variables = {"CXX": "c++"} | os.environ | extra | {"VIRTUAL_ENV": str(scratch / "venv")}
    finished = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, check=False)
    output = finished.stdout + finished.stderr
    assert (finished.returncode == 0) == succeeds, output
    return output


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def repository(scratch):
    """The working tree as a new repository, so that changes that are not committed yet are tested too."""
    folder = scratch / "repository"
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "test", cwd=folder)
    return folder


def environment(scratch, with_torch=True):
    """A new environment in place of the last. Torch and what it needs are linked in: a CUDA build is gigabytes."""
    folder = scratch / "venv"
    venv.create(folder, clear=True, with_pip=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    wanted = re.compile(
        r"(torch|torchgen|functorch|nvidia|cuda|triton|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|pybind11"
        r"|setuptools|sympy|typing_extensions)($|[-.])|(nvidia|cuda)_",
        re.IGNORECASE,
    )
    sources = [Path(path) for path in sys.path if path.endswith("-packages") and with_torch]
    for entry in (entry for source in sources if source.is_dir() for entry in source.iterdir()):
        if wanted.match(entry.name) and not (packages / entry.name).exists():
            # uv takes a package to be installed only if its record is a real folder.
            place = shutil.copytree if entry.suffix == ".dist-info" else os.symlink
            place(entry, packages / entry.name)
    return folder / "bin" / "python"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_it_installs_and_runs(scratch, repository, way):
    python, target = environment(scratch), f"git+{repository.as_uri()}"
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch / way, repository, cwd=scratch)
        (target,) = (scratch / way).iterdir()
    if way == "sdist":
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", scratch / way, cwd=repository)
        (target,) = (scratch / way).iterdir()
    output = run(python, "-m", "pip", "install", "--no-cache-dir", target, cwd=scratch)
    assert not re.search(r"Successfully installed.* torch-", output), "a second torch was installed"
    assert "torchferry" in run(python, "-m", "torchferry", "bench", "--quick", "one", cwd=scratch)


def test_a_build_without_torch_gives_the_command(scratch, repository):
    python = environment(scratch, with_torch=False)
    shutil.rmtree(repository / "build", ignore_errors=True)
    output = run(python, "-m", "pip", "install", "--no-deps", repository, cwd=scratch, succeeds=False)
    assert "python -m pip install 'torch>=2.10'" in output


def test_uv_pip_is_told_what_to_type_and_then_builds(scratch, repository):
    python = environment(scratch)
    shutil.rmtree(repository / "build", ignore_errors=True)
    output = run("uv", "pip", "install", "--no-deps", repository, cwd=scratch, succeeds=False)
    run(*shlex.split(re.search(r"uv pip install .*", output)[0]), cwd=scratch)
    assert "--no-build-isolation" in output
    run("uv", "pip", "install", "--no-deps", repository, "--no-build-isolation", cwd=scratch)
    run(python, "-c", "import torchferry", cwd=scratch)


def test_cpp_programs_build_against_the_installed_package(scratch, repository):
    build, prefix, project = repository / "build", scratch / "prefix", scratch / "project"
    shutil.rmtree(build, ignore_errors=True)
    run("cmake", "-S", ".", "-B", build, "-G", "Ninja", f"-DPython_EXECUTABLE={environment(scratch)}", cwd=repository)
    run("cmake", "--build", build, cwd=repository)
    run("cmake", "--install", build, "--prefix", prefix, cwd=repository)

    shutil.copytree(ROOT / "examples" / "libtorch", project)
    (manual,) = re.findall(r"^```cpp\n(.*?)^```", (ROOT / "docs" / "cpp.md").read_text(), re.M | re.S)
    (project / "manual.cpp").write_text(manual)
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write("add_executable(manual manual.cpp)\ntarget_link_libraries(manual PRIVATE ferry::ferry)\n")
    run("cmake", "-S", ".", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    assert "accuracy" in run(project / "build" / "train", cwd=project)
    assert "written" in run(project / "build" / "manual", cwd=project)
    assert "libpython" not in run("ldd", project / "build" / "train", cwd=project)
