"""What the benchmark scripts share."""

import argparse
import platform
from pathlib import Path

import torch

from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS

ALL = WORKLOADS | SHAPES


def chosen_workloads(description):
    """Parse the command line, print the hardware, and return the names to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(ALL)}")
    parser.add_argument("--shapes", action="store_true", help="run the further shapes instead")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ALL]:
        parser.error(f"unknown workload {unknown[0]!r}; see --help for the names")
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    return arguments.names or list(SHAPES if arguments.shapes else WORKLOADS)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
