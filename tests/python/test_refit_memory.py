"""What a refit takes and sleep gives back, by the kernel's count on a CPU and the driver's on a GPU."""

import gc
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from refit_support import by_module, checkpoint, flat, fresh_engine, random_codes, refit
from tiny_models import tiny_config

import expertly as ex

MIB = 1 << 20
ALONE_ON_THE_GPU = [pytest.mark.gpu, pytest.mark.large]  # the driver counts every process
each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=ALONE_ON_THE_GPU)])


def used(place):
    if place == "cpu":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info()
    return total - free


@contextmanager
def watching(place):
    """Yields a list that a thread fills with the memory in use, beyond what was in use at the start."""
    gc.collect()
    start, samples, done = used(place), [0], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(used(place) - start)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def large_layer(experts, place, weight_format, quantized):
    """Three Mi weights an expert, and buckets of 4 experts that all share one matrix."""
    moe = ex.create_moe(
        experts, 1024, 1024, ex.Routing(1), weight_format=weight_format, device=place, has_router=False
    )
    generator = torch.Generator().manual_seed(0)
    pieces = {"weight": torch.randn(1024, 1024, generator=generator).bfloat16()}
    if quantized:
        pieces = random_codes("weight", (1024, 1024), weight_format, generator)
    buckets = [
        {
            f"experts.{expert}.{part}_proj.{name}": value
            for expert in range(first, first + 4)
            for part in ("gate", "up", "down")
            for name, value in pieces.items()
        }
        for first in range(0, experts, 4)
    ]
    refit(moe, *buckets)
    return moe, buckets


@pytest.mark.parametrize(
    ("place", "experts", "weight_format", "quantized"),
    [
        ("cpu", 28, "fp8-ue8m0", True),
        pytest.param("cuda", 344, "fp8-ue8m0", True, marks=ALONE_ON_THE_GPU),
        pytest.param("cuda", 344, "fp8", False, marks=ALONE_ON_THE_GPU),
        pytest.param("cuda", 344, "nvfp4", False, marks=ALONE_ON_THE_GPU),
    ],
)
def test_a_refit_takes_at_most_64_mib(place, experts, weight_format, quantized):
    moe, buckets = large_layer(experts, place, weight_format, quantized)
    assert moe.weight_bytes > 64 * MIB
    with watching(place) as samples:
        refit(moe, *buckets)
    print(f"{weight_format} on {place}: peak {max(samples) / MIB:.1f} MiB for {moe.weight_bytes // MIB} MiB")
    assert len(samples) > 1
    assert max(samples) <= 64 * MIB


@each_device
def test_memory_is_flat_over_100_refits(place):
    llm = fresh_engine(checkpoint(0), place, "fp8-ue8m0")
    tensors = flat(by_module(checkpoint(1), "fp8", 0))
    refit(llm, tensors)
    gc.collect()
    start = used(place)
    for _ in range(100):
        refit(llm, tensors)
    print(f"{place}: {(used(place) - start) / MIB:.2f} MiB more after 100 refits")
    assert used(place) - start <= (MIB if place == "cpu" else 0)  # Python's heap moves a little


@pytest.mark.gpu
@pytest.mark.large
def test_a_gibibyte_of_experts_refits_with_128_mib_free():
    moe, buckets = large_layer(344, "cuda", "fp8-ue8m0", quantized=True)
    expected = moe.checksums()
    gc.collect()
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 128 * MIB, dtype=torch.uint8, device="cuda")
    try:
        start = used("cuda")
        for _ in range(10):
            refit(moe, *buckets)
            assert used("cuda") <= start
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert moe.checksums() == expected


@each_device
def test_sleep_frees_what_it_names(place, tmp_path):
    experts = 16 if place == "cpu" else 256
    tiny_config("qwen3_moe", hidden_size=512, moe_intermediate_size=512, num_experts=experts).save_pretrained(
        tmp_path
    )
    llm = ex.LLM(tmp_path, device=place, random_weights=True)
    gc.collect()
    awake = used(place)
    llm.sleep()
    without_cache = used(place)
    llm.sleep(weights=True)
    asleep = used(place)
    print(f"{place}: freed {awake - without_cache} for a cache of {llm.cache_bytes}")
    print(f"{place}: freed {without_cache - asleep} for weights of {llm.info.weight_bytes}")
    assert without_cache - asleep >= 0.95 * llm.info.weight_bytes
    if place == "cuda":  # a CPU's cache takes no memory until it is used
        assert awake - without_cache >= 0.95 * llm.cache_bytes
