"""Each contender is a program whose ranks train a workload when they are asked to, and answer with the time."""

import argparse
import functools
import socket
import time
from collections.abc import Callable

from ..workloads import WORKLOADS, Workload

Train = Callable[[int], object]  # runs so many epochs


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=__doc__)
    result.add_argument("socket", help="on which the requests come")
    result.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    return result


def serve(arguments: argparse.Namespace, prepare: Callable[[Workload], Train]) -> None:
    """Between requests every rank sleeps, and leaves the cores to the other contenders."""
    prepared = functools.lru_cache(1)(lambda name: prepare(WORKLOADS[name]))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(arguments.socket)
        for name, epochs in map(str.split, connection.makefile()):
            train, start = prepared(name), time.perf_counter()
            train(int(epochs))
            connection.sendall(f"{time.perf_counter() - start}\n".encode())
