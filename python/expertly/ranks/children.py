"""Ranks as child processes, joined to the driver and to each other by socket pairs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe

from expertly import _core
from expertly.errors import Error
from expertly.ranks import worker

# Unlike multiprocessing's children, these do not import the caller's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from expertly.ranks.children import main; main(sys.argv[1])"
)


def start(size: int, device: str, variables: dict[str, str], cleanup: ExitStack) -> list[Connection]:
    """A connection to each rank. They run until `cleanup` closes, or this process ends."""
    if device != "cpu":
        try:
            _core.resolve_device(f"cuda:{size - 1}")
        except Error as error:
            raise Error(f"ranks is {size}, and each needs a GPU of its own: {error}") from None
    processes: list[subprocess.Popen[bytes]] = []
    cleanup.callback(_kill, processes)
    to_driver, to_first = [Pipe() for _ in range(size)], [Pipe() for _ in range(size - 1)]
    try:
        for rank in range(size):
            peers = [pair[0] for pair in to_first] if rank == 0 else [to_first[rank - 1][1]]
            files = [each.fileno() for each in (to_driver[rank][1], *peers)]
            place = [rank, size, device if device == "cpu" else f"cuda:{rank}", files]
            processes.append(
                subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, json.dumps(place), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    env=os.environ | variables,
                    pass_fds=files,
                    start_new_session=True,  # a terminal's Ctrl-C is for the driver
                )
            )
    except OSError as error:
        raise Error(f"cannot start a process for rank {len(processes)}: {error}") from None
    finally:
        for end in (*(pair[1] for pair in to_driver), *(end for pair in to_first for end in pair)):
            end.close()
    return [pair[0] for pair in to_driver]


def _kill(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()


def main(place: str) -> None:
    rank, size, device, files = json.loads(place)
    connections: list[Connection] = [Connection(file) for file in files]
    threading.Thread(target=_end_with_the_driver, daemon=True).start()
    worker.run(connections[0], connections[1:], rank, size, device, "127.0.0.1")


def _end_with_the_driver() -> None:
    """Its end closes our standard input, which shows even while the main thread is stuck in a collective."""
    os.read(0, 1)
    os._exit(0)
