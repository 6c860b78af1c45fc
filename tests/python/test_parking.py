"""`sleep(weights="host")`."""

import pytest
from refit_support import behaviour, checkpoint, fresh_behaviour, fresh_engine, refit

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_parked_weights_come_back_with_no_refit(quantize, device):
    llm = fresh_engine(checkpoint(0), device, quantize)
    for seed in (0, 1):
        llm.sleep(weights="host")
        llm.sleep(weights="host")
        for call in (llm.checksums, llm.refit, lambda: llm.generate([1, 2])):
            with pytest.raises(ex.Error, match=r"wake\(\)"):
                call()
        llm.wake()
        assert (behaviour(llm), llm.weight_version) == (fresh_behaviour(seed, device, quantize), seed)
        refit(llm, checkpoint(1))


def test_dropping_wins_over_parking_in_either_order(device):
    llm = fresh_engine(checkpoint(0), device)
    for first, second in (("host", True), (True, "host")):
        llm.sleep(weights=first)
        llm.sleep(weights=second)
        llm.wake()
        with pytest.raises(ex.Error, match="a refit must still write"):
            llm.generate([1, 2])
        refit(llm, checkpoint(1))
        assert behaviour(llm) == fresh_behaviour(1, device)


def test_an_open_refit_cannot_be_parked(device):
    llm = fresh_engine(checkpoint(0), device)
    with llm.refit(partial=True), pytest.raises(ex.Error, match="while a refit is open"):
        llm.sleep(weights="host")
    assert behaviour(llm) == fresh_behaviour(0, device)


@pytest.mark.gpu
@pytest.mark.large
def test_parking_gives_the_devices_memory_back():
    with config_folder(PRESETS["qwen3-30b-a3b"] | {"num_hidden_layers": 1}) as folder:
        llm = ex.LLM(folder, "cuda", max_context=64, max_sequences=1, random_weights=True)
    sums = llm.checksums()
    llm.sleep(weights="host")  # pinning the host's memory takes some of the device's, for page tables
    llm.wake()
    llm.sleep()
    before = _core.free_memory("cuda")
    llm.sleep(weights="host")
    assert _core.free_memory("cuda") - before >= llm.info.weight_bytes
    llm.wake()
    assert llm.checksums() == sums
