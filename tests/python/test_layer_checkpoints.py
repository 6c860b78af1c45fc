"""load_moe, against the MoE block of each family in transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from layer_reference import Reference
from safetensors.torch import load_file, save_file
from test_hub import INDEX, hub  # noqa: F401
from tiny_models import DENSE, FAMILIES, relative_error, save, tiny_model

import expertly as ex

SMALL = {"vocab_size": 64, "hidden_size": 160, "num_hidden_layers": 2, "pad_token_id": None}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "num_attention_heads": 2, "num_key_value_heads": 2}
QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 64}
DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "head_dim": 32}
LLAMA4 = {"num_local_experts": 8, "intermediate_size": 96, "intermediate_size_mlp": 32}
DEEPSEEK_V4 = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "swiglu_limit": 1.5,
    "num_hash_layers": 1,
    **dict.fromkeys(["head_dim", "q_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(["num_key_value_heads", "o_groups"], 1),
}
KIMI = {"num_experts": 8, "num_experts_per_token": 3, "moe_intermediate_size": 96, "intermediate_size": 32}
KIMI |= {"num_shared_experts": 2, "num_expert_group": 4, "topk_group": 2, "linear_num_heads": 1}
OTHER_FAMILIES = {
    "deepseek_v4": DEEPSEEK_V4,
    "kimi_linear": KIMI,
    "laguna": QWEN | SHARED | {"moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 1.5},
    "llama4_text": LLAMA4 | {"interleave_moe_layer_step": 2},
    "phimoe": {"num_local_experts": 8, "intermediate_size": 96, "router_jitter_noise": 0.2},
    "qwen3_5_moe_text": QWEN | SHARED | DELTA_NET,
    "qwen3_next": QWEN | SHARED | DELTA_NET,
}
GROUPS = {"n_group": 4, "topk_group": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 160}


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            spread = 0.3 if name.endswith("bias") else 160**-0.5
            tensor.copy_((spread * torch.randn(tensor.shape, generator=generator)).bfloat16())
    return model.eval().requires_grad_(False)


def other_model(family):
    config = transformers.AutoConfig.for_model(family, **SMALL | OTHER_FAMILIES[family])
    return randomized(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def layer_of(model, layer):
    return next(module for name, module in model.named_modules() if name.endswith(f"layers.{layer}"))


def block_of(model, layer):
    return next(module for module in layer_of(model, layer).modules() if hasattr(module, "experts"))


def inputs(width):
    return torch.randn(1, 23, width, generator=torch.Generator().manual_seed(1)).bfloat16().float()


def check(model, folder, device, layer=1):
    moe = ex.load_moe(folder, layer, device=device)
    x = inputs(moe.hidden_size)
    expected = block_of(model.float(), layer)(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    if shared := getattr(layer_of(model, layer), "shared_mlp", None):  # Granite's is beside its block
        expected = expected + shared(x)
    assert relative_error(moe(x.to(device)), expected.reshape(x.shape)) <= 0.01


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(edit(config)))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edited = dict(edit(name, tensor.clone()) for name, tensor in tensors.items())
    save_file(edited, folder / "model.safetensors")


@pytest.mark.parametrize("family", sorted({*FAMILIES, *OTHER_FAMILIES} - {*DENSE, "gemma4_text"}))
def test_family(family, device, tmp_path):
    model = other_model(family) if family in OTHER_FAMILIES else tiny_model(family)
    check(model, save(model, tmp_path / "published"), device)
    check(model, save(model, tmp_path / "fused", save_original_format=False), device)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}),
        ("deepseek_v3", GROUPS | {"n_shared_experts": 2}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("glm4_moe", GROUPS),
        ("qwen3_moe", {"norm_topk_prob": False, "hidden_act": "gelu"}),
    ],
)
def test_config_keys(family, options, device, tmp_path):
    model = tiny_model(family, **options)
    check(model, save(model, tmp_path), device)


def test_kimi_k2_inside_a_multimodal_checkpoint(device, tmp_path):
    model = tiny_model("deepseek_v3")
    edit_tensors(save(model, tmp_path), lambda name, tensor: (f"language_model.{name}", tensor))
    edit_config(tmp_path, lambda c: {"model_type": "kimi_k25", "text_config": c | {"model_type": "kimi_k2"}})
    check(model, tmp_path, device)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_qwen_with_a_vision_tower(family, device, tmp_path):
    text = SMALL | (OTHER_FAMILIES["qwen3_5_moe_text"] if family == "qwen3_5_moe" else QWEN)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(VISION))
    model = randomized(
        transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    )
    check(model, save(model, tmp_path), device)
    if family == "qwen3_vl_moe":  # as transformers 4 wrote it
        edit_tensors(
            tmp_path, lambda name, each: (name, each.mT.contiguous() if ".experts." in name else each)
        )
        edit_config(tmp_path, lambda config: config | {"transformers_version": "4.57.0"})
        check(model, tmp_path, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.filterwarnings("error:the config's router")  # it has no correction bias, and needs none
def test_a_deepseek_v4_hash_layer_looks_its_experts_up(dtype, device, tmp_path):
    model = other_model("deepseek_v4")
    block, x, tokens = block_of(model, 0), inputs(160)[0], torch.arange(23) * 2
    block.gate.tid2eid.copy_(torch.arange(64 * 3).reshape(64, 3) % 7)
    save(model, tmp_path)
    edit_tensors(tmp_path, lambda name, each: (name, each.to(dtype) if "tid2eid" in name else each))
    moe = ex.load_moe(tmp_path, 0, device=device)
    ids = torch.from_numpy(moe.experts_by_token)[tokens]
    assert relative_error(moe(x.to(device), ids=ids.to(device)), block(x[None], tokens)[0]) <= 0.01
    assert relative_error(moe.route(x.numpy(), ids.numpy())[1], block.gate(x, tokens)[1]) < 1e-4
    for call in (moe, moe.route):
        with pytest.raises(ex.Error, match="hash layer"):
            call(x.to(device))
    assert ex.load_moe(tmp_path, 1, device=device).experts_by_token is None

    edit_tensors(tmp_path, lambda name, each: (name, each + 2 if "tid2eid" in name else each))
    with pytest.raises(ex.Error, match="tid2eid names expert 8"):
        ex.load_moe(tmp_path, 0, device=device)


def write(folder, config, prefix, tensors):
    def spelt(name):
        if name.startswith("experts."):
            name = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
        return prefix + name

    save_file({spelt(name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_kimi_k3_as_published(device, tmp_path):
    """transformers has no latent block. Only the routed experts are MXFP4, though `ignore` says less."""
    reference = Reference(
        routing=ex.Routing(3, "sigmoid", normalize=True),
        activation=ex.SiTU(2, 1.5),
        weight_format="mxfp4",
        shared_size=192,
        shared_bf16=True,
        latent_size=64,
        latent_norm_eps=1e-5,
    )
    reference.tensors["gate.e_score_correction_bias"] = reference.random(8, spread=0.2).float()
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 32}}
    text = SMALL | KIMI | {"model_type": "kimi_linear", "num_expert_group": 1, "topk_group": 1}
    text |= {
        "hidden_act": "situ",
        "activation_situ_beta": 2,
        "activation_situ_linear_beta": 1.5,
        "routed_expert_hidden_size": 64,
        "latent_moe_use_norm": True,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "routed_scaling_factor": 1,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": scheme},
            "ignore": ["re:.*shared_experts.*"],
        },
    }
    prefix = "language_model.model.layers.1.block_sparse_moe."
    write(tmp_path, {"model_type": "kimi_k3", "text_config": text}, prefix, reference.tensors)
    x = reference.inputs(23, device)
    assert relative_error(ex.load_moe(tmp_path, 1, device=device)(x), reference(x)) <= 0.01


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_refit_may_replace_a_hash_table(dtype, device, tmp_path):
    moe = ex.load_moe(save(other_model("deepseek_v4"), tmp_path), 0, device=device)
    before, table = moe.checksums(), (torch.arange(64 * 3).reshape(64, 3) % 8).to(dtype)
    assert not np.array_equal(moe.experts_by_token, table)
    moe.load_weights({"gate.tid2eid": table.to(device)}, allow_partial_loading=True)
    assert {name for name, value in moe.checksums().items() if value != before[name]} == {"gate.tid2eid"}
    for wrong, cause in [(table - 1, "expert -1"), (table[1:], "shape"), (table.float(), "int32 or int64")]:
        with pytest.raises(ex.Error, match=cause):
            moe.load_weights({"gate.tid2eid": wrong}, allow_partial_loading=True)
    assert np.array_equal(moe.experts_by_token, table)


def test_deepseek_v4_as_published(device, tmp_path):
    """MXFP4 experts as int8, beside a block-FP8 shared expert. Both have one-byte scales named `scale`."""
    rule = ex.Routing(3, "sqrt_softplus", normalize=True, scale=1.5)
    reference = Reference(routing=rule, activation=ex.SwiGLU(1.5), weight_format="mxfp4", shared_size=192)
    routed = {name: tensor for name, tensor in reference.tensors.items() if "shared" not in name}
    in_fp8 = Reference(weight_format="fp8-ue8m0", shared_size=192).tensors
    reference.tensors = routed | {name: tensor for name, tensor in in_fp8.items() if "shared" in name}
    reference.tensors["gate.e_score_correction_bias"] = reference.random(8, spread=0.2).float()
    tensors = {}
    for name, tensor in reference.tensors.items():
        if name.endswith("_packed"):
            name, tensor = name.removesuffix("_packed"), tensor.view(torch.int8)
        elif name.endswith("weight_scale"):
            exponents = tensor if tensor.dtype == torch.uint8 else (tensor.log2() + 127).to(torch.uint8)
            name, tensor = name.replace("weight_scale", "scale"), exponents.view(torch.float8_e8m0fnu)
        tensors[name.replace("e_score_correction_bias", "bias")] = tensor
    config = SMALL | DEEPSEEK_V4 | {"model_type": "deepseek_v4", "topk_method": "noaux_tc"}
    config |= {"n_shared_experts": 2, "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus"}
    config["quantization_config"] = {
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128] * 2,
    }
    moe = ex.load_moe(write(tmp_path, config, "layers.1.ffn.", tensors), 1, device=device)
    x = reference.inputs(23, device)
    assert relative_error(moe(x), reference(x)) <= (0.01 if device == "cpu" else 0.06)


def test_quantising_on_the_way_in(device, tmp_path):
    model = tiny_model("qwen3_moe")
    moe = ex.load_moe(save(model, tmp_path), 1, weight_format="nvfp4", device=device)
    twin = ex.create_moe(8, 160, 96, ex.Routing(3, normalize=True), weight_format="nvfp4", device=device)
    twin.load_weights(block_of(model, 1).state_dict())
    x = inputs(160).to(device)
    assert torch.equal(moe(x), twin(x))


def test_only_the_layers_shards_are_fetched(hub, tmp_path):  # noqa: F811
    model = tiny_model("mixtral", num_hidden_layers=3)
    folder = save(model, tmp_path / "model", max_shard_size="600KB")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    shard_of = json.loads(hub.files[INDEX])["weight_map"]
    check(model, "org/model", "cpu")
    fetched = {path.name for path in (tmp_path / "cache").rglob("*.safetensors")}
    assert fetched == {shard for name, shard in shard_of.items() if ".layers.1." in name}
    assert fetched < set(shard_of.values())

    needed = shard_of["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    (folder / needed).unlink()
    with pytest.raises(ex.Error, match=needed):
        ex.load_moe(folder, 1, device="cpu")


def test_what_cannot_load_is_named(tmp_path):
    save(tiny_model("deepseek_v3"), tmp_path)
    for layer, message in (
        (0, "layer 0 is dense"),
        (2, "no layer 2"),
        (-1, "no layer -1"),
        ("1", "layer is '1'"),
    ):
        with pytest.raises(ex.Error, match=message):
            ex.load_moe(tmp_path, layer, device="cpu")
    edit_tensors(tmp_path, lambda name, tensor: (name.replace("experts.3.up", "experts.3.upp"), tensor))
    with pytest.raises(ex.Error, match=r"model\.layers\.1\.mlp.*experts\.3\.upp_proj"):
        ex.load_moe(tmp_path, 1, device="cpu")
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ex.Error, match="bert"):
        ex.load_moe(tmp_path, 1, device="cpu")


@pytest.mark.filterwarnings("error:the config's router")
@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2"])
def test_a_missing_correction_bias_gives_a_warning(family, tmp_path):
    ex.load_moe(save(tiny_model(family), tmp_path), 1, device="cpu")
    edit_tensors(tmp_path, lambda name, tensor: (name.replace("correction_bias", "x.inv_freq"), tensor))
    with pytest.warns(UserWarning, match="e_score_correction_bias"):
        ex.load_moe(tmp_path, 1, device="cpu")
