from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--wheel-dir", type=lambda name: Path(name).absolute(), help="keep the wheel in this folder")
