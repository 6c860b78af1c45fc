"""Joining a group of ranks from a process of one's own."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from expertly import _core
from expertly.arguments import filled, whole
from expertly.errors import Error

Collective = _core.Collective


class Store(Protocol):
    """Such as torch.distributed's stores. `get` waits for its key."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...


def connect_ranks(
    rank: int,
    size: int,
    store: Store,
    device: str = "auto",
    address: str = "127.0.0.1",
    peer_timeout: float = 20.0,
) -> Collective:
    """Waits for the other ranks. GPUs use NCCL; CPUs use Gloo, and listen on `address`.

    The mega backend's kernel waits `peer_timeout` seconds for another rank.
    """
    if not 0 <= whole("rank", rank) < whole("size", size):
        raise Error(f"there is no rank {rank} among {size}")
    rendezvous = _core.Rendezvous(rank, size, store.set, store.get)
    if (device := _core.resolve_device(str(device))) != "cpu":
        _load_packaged_nccl()
        return filled(_core.connect_nccl(rendezvous, device), peer_timeout=peer_timeout)
    try:
        from expertly import _gloo
    except ImportError as error:
        raise Error(
            f"several ranks on CPUs need Gloo: install it (libgloo-dev) and build Expertly again ({error})"
        ) from None
    return _gloo.connect(rendezvous, str(address))


def nccl_version() -> str | None:
    """Of the library that the ranks would load, if there is one."""
    _load_packaged_nccl()
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"


def _load_packaged_nccl() -> None:
    """NVIDIA's wheel, which PyTorch also uses, is not on the loader's path. Failing it, the system's."""
    for folder in sys.path:
        with suppress(OSError):
            ctypes.CDLL(str(Path(folder, "nvidia/nccl/lib/libnccl.so.2").absolute()))
            return
