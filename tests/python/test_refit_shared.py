"""Buckets from another process."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_reference import FORMATS
from refit_support import (
    PROMPT,
    behaviour,
    by_module,
    checkpoint,
    flat,
    fresh_behaviour,
    fresh_engine,
    layer,
    layer_weights,
    write_checkpoint,
)

import expertly as ex

TRAINER = """
import json, sys
from safetensors.numpy import load_file
import expertly as ex

with ex.SharedBucket(1 << 20, sys.argv[2]) as bucket:
    for description in bucket.pack_in_turns(load_file(sys.argv[1])):
        print(json.dumps(description), flush=True)
        input()
    print("null", flush=True)
"""

ENGINE_WITHOUT_TORCH = """
import json, sys
import expertly as ex

moe = ex.create_moe(4, 256, 128, ex.Routing(top_k=2, scoring="sigmoid"), device=sys.argv[1])
with moe.refit() as refit:
    refit.load_shared(json.load(sys.stdin))
assert "torch" not in sys.modules
print(json.dumps(moe.checksums()))
"""


@contextmanager
def trainer(seed, device, folder):
    file = write_checkpoint(checkpoint(seed), folder) / "model.safetensors"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", TRAINER, file, device], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def descriptions(process):
    while line := process.stdout.readline():
        if (description := json.loads(line)) is None:
            return
        yield description
        if process.poll() is None:
            print(file=process.stdin, flush=True)
    # Python's resource tracker holds stderr open until it has cleaned up.
    raise ConnectionError(f"the trainer died: {process.stderr.read()}")


def test_a_killed_trainer_leaves_an_engine_that_the_next_one_heals(device, tmp_path):
    llm = fresh_engine(checkpoint(0), device, "fp8")
    behaviour(llm)
    loaded = []
    with (
        trainer(1, device, tmp_path) as process,
        pytest.raises(ConnectionError) as death,
        llm.refit() as refit,
    ):
        for description in descriptions(process):
            refit.load_shared(description)
            loaded.append(description)
            if len(loaded) == 2:
                process.kill()
                process.wait()
    assert len(loaded) == 2, death.value
    with pytest.raises(ex.Error, match=r"stopped half-way.*the trainer died"):
        llm.generate([PROMPT])
    with pytest.raises(ex.Error, match="sender must be alive"), llm.refit() as refit:
        refit.load_shared(loaded[-1])

    with trainer(2, device, tmp_path) as process:
        with llm.refit() as refit:
            for description in descriptions(process):
                refit.load_shared(description)
        assert process.communicate()[1] == ""
    assert behaviour(llm) == fresh_behaviour(2, device, "fp8")


def test_an_engine_needs_no_torch_and_leaves_the_senders_memory_alone(device):
    with ex.SharedBucket(2 << 20, device) as bucket:
        for seed in (1, 2):
            description = bucket.pack({name: value.to(device) for name, value in layer_weights(seed).items()})
            command = [sys.executable, "-c", ENGINE_WITHOUT_TORCH, device]
            done = subprocess.run(command, input=json.dumps(description), capture_output=True, text=True)
            assert done.stderr == ""
            assert json.loads(done.stdout) == layer(layer_weights(seed), device).checksums()


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_format_passes_through_a_reused_bucket(device, place, weight_format):
    tensors = flat(by_module(layer_weights(1), weight_format, 0))
    tensors["gate.weight"] = tensors["gate.weight"].bfloat16().t().contiguous().t()
    moe = layer(layer_weights(0), device, weight_format)
    with ex.SharedBucket(128 << 10, place) as bucket, moe.refit() as refit:
        for description in bucket.pack_in_turns(tensors):
            refit.load_shared(json.loads(json.dumps(description)))
    assert description["serial"] > 1
    assert moe.checksums() == layer(tensors, device, weight_format).checksums()


def test_a_stale_description_is_refused(device):
    moe = layer(layer_weights(0), device)
    before = moe.checksums()
    with ex.SharedBucket(2 << 20, device) as bucket:
        stale = bucket.pack(layer_weights(1))
        bucket.pack(layer_weights(2))
        with pytest.raises(ex.Error, match="packed again"), moe.refit() as refit:
            refit.load_shared(stale)
    assert moe.checksums() == before


def test_a_bucket_packed_again_during_its_load_ends_the_refit(device):
    moe = layer(layer_weights(0), device)
    with ex.SharedBucket(2 << 20, device) as bucket:
        refit = moe.refit()
        native = refit._native

        class Raced:
            commit, abandon = native.commit, native.abandon

            def load(self, tensors):
                bucket.pack(layer_weights(2))
                native.load(tensors)

        refit._native = Raced()
        with pytest.raises(ex.Error, match="packed again"):
            refit.load_shared(bucket.pack(layer_weights(1)))
    with pytest.raises(ex.Error, match="this refit is over"):
        refit.commit()
    with pytest.raises(ex.Error, match="stopped half-way"):
        moe.checksums()


@pytest.fixture(scope="module")
def described(device):
    """A layer, and a good description of weights that it already has."""
    with ex.SharedBucket(8192, device) as bucket:
        yield layer(layer_weights(0), device), bucket.pack({"gate.weight": layer_weights(0)["gate.weight"]})


def changed(description, part, key, value):
    description = json.loads(json.dumps(description))
    {"top": description, "memory": description["memory"], "tensor": description["tensors"][0]}[part][key] = (
        value
    )
    return description


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("top", "tensors", None, "needs the list 'tensors'"),
        ("top", "tensors", [3], "needs the str 'name'"),
        ("top", "serial", "1", "needs the int 'serial'"),
        ("top", "memory", {"kind": "disk"}, "'host' or 'cuda'"),
        ("top", "memory", {"kind": "host", "name": "../expertly-" + "0" * 32}, "32 hexadecimal digits"),
        ("top", "memory", {"kind": "host", "name": "expertly-" + "0" * 32}, "cannot open shared memory"),
        ("top", "memory", {"kind": "cuda", "gpu": "0" * 32, "handle": "ff"}, "128 hexadecimal digits"),
        (
            "top",
            "memory",
            {"kind": "cuda", "gpu": "0" * 32, "handle": "f0" * 64},
            "cannot open shared GPU memory",
        ),
        ("tensor", "dtype", "float64", "gate.weight is float64"),
        ("tensor", "offset", -256, "gate.weight has offset -256"),
        ("tensor", "offset", 258, "gate.weight has offset 258"),
        ("tensor", "offset", 2**64, "gate.weight lies in bytes"),
        ("tensor", "shape", [2**30, 2**30, 16], "gate.weight lies in bytes"),
        ("tensor", "shape", [-4, -256], "impossible shape"),
        ("tensor", "shape", [4.0, 256], "impossible shape"),
        ("tensor", "shape", [256, 4], "gate.weight has shape"),
        ("tensor", "name", "gait.weight", "unknown tensor gait.weight"),
    ],
)
def test_a_bad_description_says_what_is_wrong(described, part, key, value, message):
    moe, description = described
    before = moe.checksums()
    with pytest.raises(ex.Error, match=message), moe.refit(partial=True) as refit:
        refit.load_shared(changed(description, part, key, value))
    assert moe.checksums() == before


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
FIELDS = [("top", key) for key in ("memory", "serial", "tensors")] + [("memory", "kind")]
FIELDS += [("tensor", key) for key in ("name", "dtype", "shape")]


@given(st.sampled_from(FIELDS), JSON)
def test_any_description_is_harmless_or_an_error(described, field, value):
    moe, description = described
    before = moe.checksums()
    try:
        with moe.refit(partial=True) as refit:
            refit.load_shared(changed(description, *field, value))
    except ex.Error as error:
        assert str(error)
    assert moe.checksums() == before


def test_bounds_come_from_the_memory_itself():
    moe, gate = layer(layer_weights(0), "cpu"), {"gate.weight": layer_weights(1)["gate.weight"]}
    with ex.SharedBucket(4096, "cpu") as bucket, moe.refit(partial=True) as refit:
        description = bucket.pack(gate)
        with pytest.raises(ex.Error, match="outside the bucket"):
            refit.load_shared(changed(description, "tensor", "offset", 260))
        refit.load_shared(description)
    assert moe.checksums() == layer(layer_weights(0) | gate, "cpu").checksums()
    assert not Path("/dev/shm", description["memory"]["name"]).exists()


def test_the_senders_mistakes(device):
    for size in (0, -1, 1.5, 2**60):
        with pytest.raises(ex.Error, match="size"):
            ex.SharedBucket(size, device)
    with ex.SharedBucket(1024, device) as bucket:
        for tensors, message in [
            ({"a": torch.zeros(200), "b": torch.zeros(200)}, "the bucket holds 1024"),
            ({"a": torch.zeros(2, dtype=torch.float64)}, "a is float64"),
            ({"a": [1.0]}, "a is a list"),
            (7, "must be a dict"),
        ]:
            with pytest.raises(ex.Error, match=message):
                bucket.pack(tensors)
        with pytest.raises(ex.Error, match="tensor a takes 2048 bytes"):
            next(bucket.pack_in_turns({"a": torch.zeros(512)}))
    with pytest.raises(ex.Error, match="closed"):
        bucket.pack({})
