"""Buckets from a trainer's group, through the Python interface."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from engine_support import engine, model
from ranks_support import trainer
from torch.distributed import distributed_c10d

import expertly as ex
from expertly.receiver import Receiver


def join(llm, sender, **options):
    return llm.join_trainer("127.0.0.1", sender.port, 1, sender.world_size, backend="gloo", **options)


def receive(group, announcement):
    group.receive(announcement["names"], announcement["dtypes"], announcement["shapes"])


def test_each_bucket_is_loaded_once(device):
    llm = engine(device)
    with trainer(1) as sender, llm.refit() as refit:
        group = join(llm, sender)
        with pytest.raises(ex.Error, match="holds no bucket"):
            refit.load_received(group)
        receive(group, sender.send(model(1).state_dict()))
        refit.load_received(group)
        with pytest.raises(ex.Error, match="holds no bucket"):
            refit.load_received(group)
    assert llm.checksums() == engine(device, seed=1).checksums()


def test_a_wrong_call_is_named():
    llm = engine("cpu")
    with trainer(1) as sender:
        for timeout in (0, "60", None, float("nan"), float("inf")):
            with pytest.raises(ex.Error, match="timeout is"):
                join(llm, sender, timeout=timeout)
        group = join(llm, sender)
    with pytest.raises(ex.Error, match="names is 'a'"):
        group.receive("a", [torch.float32], [[1]])
    with pytest.raises(ex.Error, match="shapes is None"):
        group.receive(["a"], [torch.float32], None)

    refit = llm.refit()
    with pytest.raises(ex.Error, match="group is None"):
        refit.load_received(None)
    refit.abandon(KeyError("a reason need not be text"))
    assert llm.checksums() == engine("cpu").checksums()


def test_a_bucket_that_cannot_be_held_is_received_all_the_same(monkeypatch):
    llm = engine("cpu")
    with trainer(1) as sender:
        group = join(llm, sender)
        with pytest.raises(ex.Error, match="is float64"):
            receive(group, sender.send({"a": torch.ones(3, dtype=torch.float64)}))
        with monkeypatch.context() as patch, pytest.raises(ex.Error, match="takes 80 bytes"):
            patch.setattr(ex._core, "free_memory", lambda device: 40)
            receive(group, sender.send({"a": torch.ones(10), "b": torch.ones(10)}))
        receive(group, sender.send(model(1).state_dict()))
    with llm.refit() as refit:
        refit.load_received(group)
    assert llm.checksums() == engine("cpu", seed=1).checksums()


def test_the_nccl_group_is_made_by_pytorchs_helper(monkeypatch):
    """With Gloo in NCCL's place, which leaves the arguments, the keys and the registry as they are."""
    helper, patience = distributed_c10d._new_process_group_helper, timedelta(seconds=60)

    def with_gloo(size, rank, ranks, backend, *args, **options):
        assert backend == "nccl"
        return helper(size, rank, ranks, dist.Backend("cuda:gloo"), *args, **options)

    def meet(store):
        for prefix in ("slime-pp_0", "slime-pp_0/", "cuda/"):
            store = dist.PrefixStore(prefix, store)
        return dist.ProcessGroupGloo(store, 0, 2, patience)

    monkeypatch.setattr(distributed_c10d, "_new_process_group_helper", with_gloo)
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    for _ in range(2):  # the name is free again for a trainer that comes back
        listener = socket.create_server(("127.0.0.1", 0))
        port, own = listener.getsockname()[1], {"master_listen_fd": listener.detach(), "use_libuv": False}
        store = dist.TCPStore("127.0.0.1", port, 2, True, patience, wait_for_workers=False, **own)
        with ThreadPoolExecutor(1) as thread:
            met = thread.submit(meet, store)
            receiver = Receiver(1, 2, "127.0.0.1", port, "slime-pp_0", "nccl", "cuda:3", 60)
        assert (met.result().size(), receiver._group.rank()) == (2, 1)
        assert receiver._group.bound_device_id == (
            torch.device("cuda:3") if torch.__version__ >= "2.15" else None
        )
        del receiver
