"""Memory that another process can open: CUDA IPC on a GPU, POSIX shared memory on the host.

A region lasts until the `cleanup` that it was made or opened with closes.
"""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from expertly import _core
from expertly.errors import Error

Locator = dict[str, str]  # what another process needs in order to open a region

_HOST_FOLDER = "/dev/shm"


@dataclass(frozen=True)
class Region:
    address: int
    size: int
    device: str

    def tensor(self, offset: int, dtype: str, shape: list[int]) -> _core.Tensor:
        return _core.Tensor.at(self.address + offset, dtype, shape, self.device)


# CUDA does not let a process open a handle of its own.
_own_gpu_regions: dict[str, Region] = {}


def create(size: int, device: str, cleanup: ExitStack) -> tuple[Region, Locator]:
    return _create_on_host(size, cleanup) if device == "cpu" else _create_on_gpu(size, device, cleanup)


def open_on_host(name: str, least_size: int, cleanup: ExitStack) -> Region:
    # Not through SharedMemory, whose tracker would remove the sender's memory when this process ends.
    try:
        file = os.open(f"{_HOST_FOLDER}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        cleanup.callback(os.close, file)
        size = os.fstat(file).st_size
        if size < least_size:
            raise Error(f"shared memory {name} has {size} bytes, too few for a bucket")
        mapping = cleanup.enter_context(mmap.mmap(file, size, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(
            f"cannot open shared memory {name}: {error.strerror}; its sender must be alive on this machine, "
            "with the bucket open"
        ) from None
    return Region(_address(mapping), size, "cpu")


def open_on_gpu(gpu: str, handle: str, cleanup: ExitStack) -> Region:
    if handle in _own_gpu_regions:
        return _own_gpu_regions[handle]
    opened = _core.IpcMemory.open(gpu, handle)
    cleanup.callback(opened.close)
    return Region(opened.address, opened.size, opened.device)


def _create_on_host(size: int, cleanup: ExitStack) -> tuple[Region, Locator]:
    name = f"expertly-{secrets.token_hex(16)}"
    try:
        # Python's resource tracker removes it if this process is killed.
        memory = SharedMemory(name, create=True, size=size)
        cleanup.callback(_remove, memory)
        # Or a full file system would show later, as a bus error.
        with open(f"{_HOST_FOLDER}/{name}", "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise Error(
            f"cannot take {size} bytes of shared memory in {_HOST_FOLDER}: {error.strerror}"
        ) from None
    return Region(_address(memory.buf), size, "cpu"), {"kind": "host", "name": name}


def _create_on_gpu(size: int, device: str, cleanup: ExitStack) -> tuple[Region, Locator]:
    memory = _core.IpcMemory.create(device, size)
    cleanup.callback(memory.close)
    region = _own_gpu_regions[memory.handle] = Region(memory.address, memory.size, device)
    cleanup.callback(_own_gpu_regions.pop, memory.handle)
    return region, {"kind": "cuda", "gpu": memory.gpu, "handle": memory.handle}


def _remove(memory: SharedMemory) -> None:
    memory.close()
    with suppress(FileNotFoundError):
        memory.unlink()


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
