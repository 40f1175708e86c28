"""What the benchmark scripts share."""

import argparse
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS, best_seconds

ALL = WORKLOADS | SHAPES


def chosen_workloads(description):
    """Parse the command line, print the hardware, and return the names to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(ALL)}")
    parser.add_argument("--shapes", action="store_true", help="run the further shapes instead")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ALL]:
        parser.error(f"unknown workload {unknown[0]!r}; see --help for the names")
    print_hardware()
    return arguments.names or list(SHAPES if arguments.shapes else WORKLOADS)


def run_parts(parser, *parts):
    """Parse the command line, and call all the parts or the chosen one with the result."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("--part", choices=named, help="run only this one")
    arguments = parser.parse_args()
    print_hardware()
    for part in [named[arguments.part]] if arguments.part else parts:
        part(arguments)


def print_hardware():
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")


def interleaved_seconds(*jobs, runs=50, patience=4.0):
    """The fastest time of each job. They take turns, so that noise reaches all alike."""
    rounds = []
    while len(rounds) < runs and sum(map(sum, rounds)) < patience:
        rounds.append([best_seconds(job, 1) for job in jobs])
    return [min(times) for times in zip(*rounds, strict=True)]


def status(field):
    """Bytes of this process's memory, such as VmRSS or its peak VmHWM. Needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
