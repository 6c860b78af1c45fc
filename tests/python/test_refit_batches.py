"""A bucket's matrices become block FP8 in batches. Files go matrix by matrix, on the CPU, and judge them."""

import pytest
import torch
from published import write_tensors

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder


def weights(experts, hidden, width):
    """Magnitudes that vary widely within a block, so that some codes fall below the normal range."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        spread = torch.randint(-20, 2, shape, generator=generator).float().exp2()
        return (torch.randn(shape, generator=generator) * spread).bfloat16()

    tensors = {"gate.weight": random(experts, hidden)}
    for expert in range(experts):
        for part, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            tensors[f"experts.{expert}.{part}_proj.weight"] = random(*shape)
    tensors["experts.0.up_proj.weight"].zero_()
    return tensors


def from_files(tensors, folder, weight_format):
    (experts, hidden), width = tensors["gate.weight"].shape, len(tensors["experts.0.up_proj.weight"])
    config = {"model_type": "olmoe", "hidden_size": hidden, "intermediate_size": width}
    config |= {"num_hidden_layers": 1, "num_experts": experts, "num_experts_per_tok": 1}
    write_tensors(folder, {f"model.layers.0.mlp.{name}": each for name, each in tensors.items()}, config)
    return ex.load_moe(folder, 0, weight_format, device="cpu").checksums()


LAYOUTS = {
    "plain": lambda tensor: tensor,
    "padded rows": lambda tensor: torch.nn.functional.pad(tensor, (0, 8), value=1e9)[:, :-8],
    "unaligned": lambda tensor: torch.nn.functional.pad(tensor, (1, 7))[:, 1:-7],
    "transposed": lambda tensor: tensor.T.contiguous().T,
    "float32": torch.Tensor.float,
}


@pytest.mark.parametrize("weight_format", ["fp8", "fp8-ue8m0"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_give_the_bits_of_files(layout, weight_format, device, tmp_path):
    tensors = weights(3, 272, 144)  # both end in a short block
    expected = from_files(tensors, tmp_path, weight_format)
    moe = ex.create_moe(3, 272, 144, ex.Routing(1), weight_format=weight_format, device=device)
    moe.load_weights({name: LAYOUTS[layout](tensor.to(device)) for name, tensor in tensors.items()})
    assert moe.checksums() == expected


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_the_tensor_at_fault_in_a_batch_is_named(value, device):
    moe = ex.create_moe(3, 272, 144, ex.Routing(1), weight_format="fp8", device=device)
    tensors = {name: tensor.to(device) for name, tensor in weights(3, 272, 144).items()}
    tensors["experts.1.down_proj.weight"][-1, -1] = value
    with pytest.raises(ex.Error, match=r"experts\.1\.down_proj\.weight holds a NaN"):
        moe.load_weights(tensors)


def test_more_matrices_than_a_batch_holds(device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 11}
    with config_folder(PRESETS["qwen3-30b-a3b"] | sizes) as folder:
        generator = torch.Generator().manual_seed(0)
        tensors = {
            name: torch.randn(shape, generator=generator).bfloat16()
            for name, shape in _core.needed_tensors(folder)
        }
        llm = ex.LLM(folder, device, "fp8", 16, max_sequences=1, random_weights=True)
        expected = ex.LLM(write_tensors(folder, tensors), "cpu", "fp8", 16, max_sequences=1).checksums()
    with llm.refit() as refit:
        refit.load({name: tensor.to(device) for name, tensor in tensors.items()})
    assert len(tensors) > 4096 + 100 and llm.checksums() == expected


def test_a_bucket_that_threads_share_names_its_first_fault_and_writes_nothing(device):
    moe = ex.create_moe(128, 16, 16, ex.Routing(1), device=device)
    tensors = weights(128, 16, 16)
    moe.load_weights(tensors)
    before = moe.checksums()
    faulty = {name: -tensor for name, tensor in tensors.items()}
    for expert in (40, 41, 100, 127):
        faulty[f"experts.{expert}.up_proj.weight"] = torch.zeros(16, 8)
    with pytest.raises(ex.Error, match=r"experts\.40\.up_proj\.weight has shape"):
        moe.load_weights(faulty)
    assert moe.checksums() == before
