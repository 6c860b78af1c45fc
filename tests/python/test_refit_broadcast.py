"""Buckets from a trainer's group, through the Python interface."""

import pytest
import torch
from engine_support import engine, model
from ranks_support import trainer

import expertly as ex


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
