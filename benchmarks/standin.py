"""Runs Python on the stand-in CUDA runtime of `check --cuda`, with four devices and without the checker.

usage: python benchmarks/standin.py ARGUMENT...   (the arguments are Python's own, such as -m torchferry bench)
"""

import sys

from torchferry.sim._cuda import restart

if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        sys.exit(__doc__)
    restart(4, sys.argv[1:])
