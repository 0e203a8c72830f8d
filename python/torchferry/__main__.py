"""The command line: `python -m torchferry COMMAND`."""

import argparse
import sys

from torchferry._tools.bench.command import add_bench_arguments
from torchferry._tools.profile.command import add_profile_arguments
from torchferry.sim._commands import add_check_arguments, add_trace_arguments


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchferry")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_profile_arguments(commands.add_parser("profile", help="run a script and say where its steps' time goes"))
    add_bench_arguments(commands.add_parser("bench", help="time torchferry beside its peers on this machine"))
    add_check_arguments(
        commands.add_parser("check", help="run a script on the simulator and report its transfer races")
    )
    add_trace_arguments(commands.add_parser("trace", help="run a script on the simulator and write its timeline"))
    options = parser.parse_args()
    status: int = options.run(options)
    return status


if __name__ == "__main__":
    sys.exit(main())
