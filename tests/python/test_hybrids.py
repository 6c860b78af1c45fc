"""Models with recurrent layers against their judges, and proof that the judges would see a mistake."""

import pytest
import torch
import transformers
from family_judge import BATCHES, Judge, judge_of, median_row_error
from published import read_config
from tiny_models import (
    RECURRENT,
    edit_config,
    edit_tensors,
    randomized,
    relative_error,
    save,
    tiny_config,
    tiny_model,
)

import expertly as ex
from expertly import _core, preflight

LONG = BATCHES[0][0]


@pytest.mark.parametrize("family", [*RECURRENT, "laguna"])
def test_a_prompt_in_several_steps(family, device, tmp_path):
    """The steps end inside the kernel's chunks, and the last is shorter than the convolution."""
    judge = judge_of(family)
    logits = ex.LLM(save(judge.model, tmp_path), device, step_tokens=67).logits(LONG)
    assert median_row_error(logits, judge.expected[: len(LONG)]) <= 0.01
    starts = [start + offset for start in (67, 134, 201, 268) for offset in (0, 1)]
    assert median_row_error(logits[starts], judge.expected[starts]) <= 0.02


def rows(first, end, change):
    """Changes only some of a tensor's rows."""
    return lambda tensor: torch.cat([tensor[:first], change(tensor[first:end]), tensor[end:]])


def reordered(*order):
    """Cuts the rows into equal blocks, and takes them in this order."""
    return lambda tensor: tensor.unflatten(0, (len(order), -1))[list(order)].flatten(0, 1)


def faster(a_log):
    return a_log + 0.7


QWEN, TILED = "qwen3_5_moe_text", reordered(0, 2, 1, 3)
# Each makes the engine compute what it would if it had that mistake.
MISTAKES = {
    "decay twice as fast": (QWEN, {"A_log": faster}),
    "decay of another head": (QWEN, {"dt_bias": reordered(1, 0, 3, 2)}),
    "decay of another channel": ("kimi_linear", {"dt_bias": lambda bias: bias.roll(1)}),
    "bounded decay of another channel": ("kimi_k3", {"dt_bias": lambda bias: bias.roll(1)}),
    "Mamba's decay of another head": ("nemotron_h", {"A_log": reordered(1, 0, 3, 2)}),
    "gate of another head": (QWEN, {"in_proj_z.weight": TILED}),
    "gate reversed": ("kimi_linear", {"g_b_proj.weight": torch.neg}),
    "beta reversed": (QWEN, {"in_proj_b.weight": torch.neg}),
    "attention's gates as a second half": (QWEN, {"q_proj.weight": reordered(0, 4, 1, 5, 2, 6, 3, 7)}),
    "Laguna's gate of another head": ("laguna", {"g_proj.weight": lambda gate: gate.roll(1, 0)}),
    "value heads with another key head": (
        QWEN,
        dict.fromkeys(["in_proj_qkv.weight", "conv1d.weight"], rows(0, 512, reordered(1, 0, 3, 2))),
    ),
    "b and a not ordered by key head": ("qwen3_next", {"in_proj_ba.weight": TILED}),
    "Mamba's B and C swapped": (
        "granitemoehybrid",
        {"in_proj.weight": rows(1024, 1280, reordered(1, 0))}
        | dict.fromkeys(["conv1d.weight", "conv1d.bias"], rows(512, 768, reordered(1, 0))),
    ),
    "convolution reversed": ("nemotron_h", {"conv1d.weight": lambda taps: taps.flip(-1)}),
    "n-grams' convolution reversed": ("qwen4_exp_text", {"ple.conv1d.weight": lambda taps: taps.flip(-1)}),
    "n-grams' next row": ("qwen4_exp_text", {"shard_0.weight": lambda rows: rows.roll(1, 0)}),
    "another stream's share of a block": ("qwen4_exp_text", {"block_inject_weight.weight": TILED}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_exceeds_the_limit(mistake, tmp_path):
    family, changes = MISTAKES[mistake]
    judge = judge_of(family)
    with edit_tensors(save(judge.model, tmp_path)) as tensors:
        for ending, change in changes.items():
            tensors |= {name: change(each) for name, each in tensors.items() if name.endswith(ending)}
    assert judge.error(ex.LLM(tmp_path, "cpu")) > judge.limit


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # transformers 5.17 has no other name
@pytest.mark.parametrize("variant", ["qwen3_5_square", "kimi_linear", "nemotron_super"])
def test_a_transposed_state_exceeds_the_limit(variant, tmp_path):
    """These states are square, so no shape would show it."""
    judge, tokens = judge_of(variant), torch.tensor(BATCHES[1][:4])
    llm = ex.LLM(save(judge.model, tmp_path), "cpu", step_tokens=24)
    ours = torch.stack([torch.tensor(llm.logits(prompt)[24:]) for prompt in BATCHES[1][:4]])

    def resumed(change):
        cache = judge.model(tokens[:, :24], use_cache=True).past_key_values
        for layer in cache.layers:
            if (state := getattr(layer, "recurrent_states", {}).get(0)) is not None:
                state.copy_(change(state.clone()))
        return judge.model(tokens[:, 24:], past_key_values=cache).logits

    assert relative_error(ours, resumed(lambda state: state)) <= judge.limit
    assert relative_error(ours, resumed(lambda state: state.mT)) > judge.limit


def test_granite_normalises_each_group_of_heads(tmp_path):
    pytest.importorskip("transformers", minversion="5.27", reason="older ones normalise all heads together")
    judge = Judge(tiny_model("granitemoehybrid", mamba_n_groups=2, num_local_experts=0))
    assert judge.error(ex.LLM(save(judge.model, tmp_path), "cpu")) <= judge.limit


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_next", {"full_attention_interval": 2, "drop": ["layer_types"]}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"], "rope_theta": 1e4}),
        (
            "nemotron_h",
            {
                "hybrid_override_pattern": "ME*-M",
                "num_hidden_layers": 5,
                "time_step_limit": [0.0, float("inf")],
                "drop": ["layers_block_type"],
            },
        ),
        (
            "kimi_linear",
            {
                "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3], "num_heads": 2},
                "first_k_dense_replace": 1,
                "drop": ["layer_types", "mlp_layer_types", "linear_num_heads"],
            },
        ),
        (
            "qwen4_exp_text",
            {"layer_types": ["linear_attention", "qwen_sparse_attention", "linear_attention"]},
        ),
        (
            "qwen4_exp_text",
            {"model_type": "qwen4_moe_text", "full_attention_interval": 2, "drop": ["layer_types"]},
        ),
        (
            "gemma4_text",
            {
                "global_head_dim": 512,
                "num_global_key_value_heads": 2,
                "drop": ["per_layer_config", "rope_parameters"],
            },
        ),
        ("laguna", {"partial_rotary_factor": 0.5, "gating": True, "drop": ["mlp_layer_types"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_published_spelling_of_a_config_gives_the_same_bits(family, changes, tmp_path):
    expected = ex.LLM(save(tiny_model(family), tmp_path), "cpu").logits(LONG[:40])
    assert (ex.LLM(edit_config(tmp_path, **changes), "cpu").logits(LONG[:40]) == expected).all()


VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 160}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}


@pytest.mark.parametrize(
    ("family", "text"),
    [("qwen3_5", "qwen3_5_text"), ("qwen3_5_moe", "qwen3_5_moe_text"), ("qwen3_vl_moe", "qwen3_moe")],
)
def test_the_text_of_a_model_with_a_vision_tower(family, text, device, tmp_path):
    keys = tiny_config(text, rope_parameters=MROPE).to_diff_dict()
    del keys["model_type"]
    config = transformers.AutoConfig.for_model(family, text_config=keys, vision_config=dict(VISION))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    judge = Judge(randomized(model))
    assert "vision_config" in read_config(save(model, tmp_path))
    llm = ex.LLM(tmp_path, device)
    assert judge.error(llm) <= judge.limit
    loaded = llm.checksums()
    with llm.refit() as refit:
        refit.load(model.state_dict())
    assert llm.checksums() == loaded


SENTENCE = list(b"A state forgets slowly, and what it keeps is corrected by every word that follows. ")
ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
TRAINED = {
    QWEN: ONE_OF_EACH | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "kimi_linear": ONE_OF_EACH,
    "nemotron_h": {},
}


@pytest.mark.parametrize(
    ("family", "device"),
    [(QWEN, "cpu"), *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in TRAINED)],
)
def test_a_trained_hybrid_agrees_with_transformers_over_4096_tokens(
    family, device, tmp_path, record_property
):
    text = torch.tensor(SENTENCE * 50, device=device)[None, :4096]
    # Every expert is chosen, so that rounding cannot change the routing.
    options = TRAINED[family] | {"max_position_embeddings": 4096, "num_experts_per_tok": 8}
    model = tiny_model(family, **options).to(device)
    for name, a_log in model.named_parameters():
        if name.endswith("A_log"):  # so that some heads remember thousands of tokens
            a_log.view(-1)[::2] -= 5
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), lr=3e-3)
    for step in range(30):
        batch = text[:, 29 * step :][:, :128]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())

    # One long prefill, and then decoding from its state.
    llm, prompt = ex.LLM(save(model, tmp_path), device, max_sequences=4), text[0, :-128].tolist()
    output = llm.generate([prompt], ex.SamplingParams(128, logprobs=20))[0].outputs[0]
    tokens = prompt + output.token_ids
    expected = model(torch.tensor([tokens], device=device), use_cache=False).logits[0].cpu()
    right = expected[: len(prompt) - 1].argmax(-1) == torch.tensor(prompt[1:])
    assert right.float().mean() > 0.8, "the model has not learnt its sentence"
    logits = llm.logits(tokens)
    errors = [relative_error(logits[at : at + 512], expected[at : at + 512]) for at in range(0, 4096, 512)]
    record_property("errors", errors)
    assert max(errors) <= 0.02
    ours = [list(top.values()) for top in output.top_logprobs]
    steps = zip(expected[-129:-1].log_softmax(-1), output.top_logprobs, strict=True)
    assert relative_error(ours, [row[list(top)].tolist() for row, top in steps]) <= 0.02


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act.*recurrent"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_next", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim.*at most 4"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_next", {"linear_value_head_dim": 256}, "values of width 256"),
        ("qwen3_next", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen3_next", {"layer_types": ["indexed_attention"] * 3}, "layer_types"),
        ("qwen4_exp_text", {"hc_count": 2}, "hc_count"),
        ("qwen4_exp_text", {"indexer_budget": 6}, "indexer_budget"),
        ("qwen4_exp_text", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4_exp_text", {"ple_layer_ids": [0]}, "ple_layer_ids.*counted from 1"),
        ("qwen4_exp_text", {"ple_embed_dim": 100}, "ple_embed_dim"),
        ("qwen4_exp_text", {"ngram_vocab_size_base": 10**9}, "ngram_vocab_size_base"),
        ("qwen4_exp_text", {"eos_token_id": None}, "eos_token_id"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "embeddings for each layer"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "layers that share a cache"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, "sliding_window"),
        ("kimi_linear", {"dsa_config": {"index_topk": 2048}}, "dsa_config.*sparse attention"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": 5}}, "gate_lower_bound"),
        ("laguna", {"num_attention_heads_per_layer": [4, 5]}, "num_attention_heads_per_layer"),
        ("laguna", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("nemotron_h", {"mamba_hidden_act": "relu2"}, "mamba_hidden_act"),
        ("nemotron_h", {"n_groups": 3}, "mamba_num_heads"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.0]}, "time_step_limit"),
        ("granitemoehybrid", {"mamba_n_heads": 7}, "mamba_n_heads"),
    ],
    ids=str,
)
def test_the_config_alone_shows_what_cannot_run(family, changes, cause, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(ex.Error, match=cause):
        _core.inspect(edit_config(tmp_path, **changes), None)


def test_a_shape_that_no_gpu_runs_is_refused_before_a_download(tmp_path, monkeypatch):
    tiny_config("qwen3_next", linear_value_head_dim=3).save_pretrained(tmp_path)
    monkeypatch.setattr(preflight, "_free_memory", lambda *_: ("cpu", 1 << 40))
    preflight.check_llm(tmp_path, _core.LlmOptions(), 0)
    monkeypatch.setattr(preflight, "_free_memory", lambda *_: ("cuda:0", 1 << 40))
    with pytest.raises(ex.Error, match=r'backend.*device="cpu" can run it'):
        preflight.check_llm(tmp_path, _core.LlmOptions(), 0)
