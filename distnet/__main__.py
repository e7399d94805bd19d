"""The command line: `python -m distnet doctor`."""

import argparse
import sys

from . import __version__, doctor

parser = argparse.ArgumentParser(prog="python -m distnet")
parser.add_argument("--version", action="version", version=f"distnet {__version__}")
parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
    "doctor", help="report on the MPI library, hosts and cores, and say what to change; run it as you would your script"
)

if __name__ == "__main__":
    parser.parse_args()
    sys.exit(doctor.main())
