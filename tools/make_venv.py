"""Creates a virtual environment that also sees the packages of the interpreter that runs this, if they include torch.

So the project builds against the user's own torch, and installs nothing into the user's environment.
"""

import argparse
import importlib.util
import site
import sysconfig
import venv
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    venv.create(folder, with_pip=True, symlinks=True)
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    inherited = dict.fromkeys([str(Path(spec.origin).parents[1]), *site.getsitepackages()])
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    # Plain paths: the other environment's own .pth files, and an editable torchferry with them, stay out.
    (packages / "inherited.pth").write_text("".join(f"{path}\n" for path in inherited))


if __name__ == "__main__":
    main()
