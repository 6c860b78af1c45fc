"""transformers judges the pieces of kimi_k3.py, which judges the engine in test_families.py."""

import kimi_k3
import pytest
import torch
import transformers
from family_judge import judge_of
from published import read_config
from tiny_models import edit_config, edit_tensors, relative_error, save, tiny_config, tiny_model
from torch import nn
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate
from transformers.models.kimi_linear import modeling_kimi_linear as kimi_linear
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

import expertly as ex

X = torch.randn(2, 70, 160, generator=torch.Generator().manual_seed(0))
UNCAPPED = {"activation_situ_beta": 1e6, "activation_situ_linear_beta": 1e6}  # SiTU is then SwiGLU


def assert_agree(ours, theirs):
    assert relative_error(ours(X.double()), theirs) < 1e-5


def load(module, tensors):
    module.load_state_dict({name: tensors[name] for name in module.state_dict()})
    return module.eval().requires_grad_(False)


def test_delta_attention_is_kimi_linears_with_glms_bounded_decay():
    ours = tiny_model("kimi_k3").model.layers[0].self_attn
    theirs = kimi_linear.KimiLinearDeltaAttention(tiny_config("kimi_linear"), 0)
    sizes = {"hidden_size": 160, "linear_num_heads": 2, "linear_head_dim": 128, "linear_lower_bound": -5.0}
    theirs.forget_gate = Glm5NextTextForgetGate(transformers.AutoConfig.for_model("glm5_next_text", **sizes))
    theirs.g_a_proj, theirs.g_b_proj = nn.Identity(), kimi_k3.linear(160, 256)
    tensors = ours.state_dict()
    tensors |= {f"forget_gate.{name}": tensor for name, tensor in tensors.items()}
    tensors["conv1d.weight"] = torch.cat([tensors[f"{part}_conv1d.weight"] for part in "qkv"])
    tensors["g_b_proj.weight"] = tensors["g_proj.weight"]
    assert_agree(ours, load(theirs, tensors)(X))


def test_latent_attention_is_kimi_linears_with_a_gate():
    ours = tiny_model("kimi_k3").model.layers[1].self_attn
    config = tiny_config("kimi_linear", attn_implementation="eager")
    theirs = load(kimi_linear.KimiLinearAttention(config, 1), ours.state_dict())
    theirs.o_proj.register_forward_pre_hook(lambda _, y: y[0] * ours.g_proj(X.double()).sigmoid().float())
    assert_agree(ours, theirs(X, attention_mask=torch.full((1, 1, 70, 70), -torch.inf).triu(1))[0])


def test_the_latent_block_is_nemotrons_with_kimi_linears_experts_and_a_norm():
    ours = tiny_model("kimi_k3", routed_scaling_factor=1.5, **UNCAPPED).model.layers[1].block_sparse_moe
    theirs = NemotronHMoE(tiny_config("nemotron_h", moe_latent_size=128))
    config = tiny_config("kimi_linear", experts_implementation="eager")
    theirs.gate = kimi_linear.KimiLinearTopkRouter(config)
    theirs.shared_experts = kimi_linear.KimiLinearMLP(config, 192)
    config.hidden_size = 128
    theirs.experts = kimi_linear.KimiLinearExperts(config)
    theirs.fc2_latent_proj = nn.Sequential(kimi_linear.KimiLinearRMSNorm(128, 1e-5), theirs.fc2_latent_proj)
    renamed = {
        "experts.gate_up_proj": torch.stack([torch.cat([e.w1.weight, e.w3.weight]) for e in ours.experts]),
        "experts.down_proj": torch.stack([expert.w2.weight for expert in ours.experts]),
        "fc1_latent_proj.weight": ours.routed_expert_down_proj.weight,
        "fc2_latent_proj.0.weight": ours.routed_expert_norm.weight,
        "fc2_latent_proj.1.weight": ours.routed_expert_up_proj.weight,
    }
    assert_agree(ours, load(theirs, ours.state_dict() | renamed)(X))


@pytest.fixture(scope="module")
def judge():
    return judge_of("kimi_k3")


@pytest.mark.parametrize(
    "wrong",
    [
        {"attn_res_block_size": 1},
        {"attn_res_block_size": 3},
        {"activation_situ_beta": 1.0},
        {"activation_situ_linear_beta": 1.5},
        {"mla_use_nope": False},
        {"gate_lower_bound": None},
    ],
    ids=str,
)
def test_a_wrong_config_exceeds_the_limit(judge, wrong, tmp_path):
    text = read_config(save(judge.model, tmp_path))["text_config"]
    (text["linear_attn_config"] if "gate_lower_bound" in wrong else text).update(wrong)
    assert judge.error(ex.LLM(edit_config(tmp_path, text_config=text), "cpu")) > judge.limit


@pytest.mark.parametrize("name", ["1.self_attn.g_proj", "2.mlp_res_proj", "output_attn_res_proj"])
def test_a_wrong_gate_or_mix_exceeds_the_limit(judge, name, tmp_path):
    with edit_tensors(save(judge.model, tmp_path)) as tensors:
        (tensor,) = (tensor for key, tensor in tensors.items() if name in key)
        tensor.neg_()
    assert judge.error(ex.LLM(tmp_path, "cpu")) > judge.limit
