"""For tests of ranks: a trainer that broadcasts its weights as RL frameworks do to SGLang, and processes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # PyTorch's Gloo, here and in the ranks, stays on loopback


class Trainer:
    """Rank 0 of a group. Its calls run on a thread, since they wait for the engine."""

    def __init__(self, thread, receivers, name):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.world_size, self.name = listener.getsockname()[1], 1 + receivers, name
        self.invitation = {
            "master_address": "127.0.0.1",
            "master_port": self.port,
            "rank_offset": 1,
            "world_size": self.world_size,
            "group_name": name,
            "backend": "gloo",
        }
        self._thread = thread
        self._joined = thread.submit(self._join, listener.detach())

    def _join(self, listener):
        patience = timedelta(seconds=120)
        store = dist.TCPStore(
            "127.0.0.1",
            self.port,
            self.world_size,
            True,
            patience,
            master_listen_fd=listener,
            use_libuv=False,
        )
        group, _ = distributed_c10d._new_process_group_helper(
            self.world_size, 0, [], "gloo", dist.PrefixStore(self.name, store), self.name, timeout=patience
        )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(self.world_size)}
        return group

    def send(self, tensors):
        """Starts the broadcasts, and returns what announces them."""
        for tensor in tensors.values():
            plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # Gloo knows no FP8
            self._thread.submit(lambda plain=plain: dist.broadcast(plain, 0, self._joined.result()))
        return {
            "group_name": self.name,
            "names": list(tensors),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }


@contextmanager
def trainer(receivers, name="weight_update_group", must_join=True):
    thread = ThreadPoolExecutor(1)
    sender = Trainer(thread, receivers, name)
    try:
        yield sender
    finally:
        thread.shutdown()
        if not sender._joined.exception():  # PyTorch has room for one group of each name
            dist.destroy_process_group(sender._joined.result())
    if must_join:
        sender._joined.result()  # a failure to join must not hide the test's own


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
