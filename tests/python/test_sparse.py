"""The families with sparse attention, with budgets far below the prompts' lengths."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from engine_support import assert_bits_survive_preemption, assert_idle, bits, complete, sampled, text
from family_judge import DEEPSEEK_YARN, YARN
from published import LAYOUTS, read_config, read_tensors, write_tensors
from refit_support import refit
from test_drafts import SMALL, answers, head_errors
from test_ranks_shares import on_ranks
from tiny_heads import decoder_of, head_for, save_with_head
from tiny_models import (
    deepseeks_name,
    edit_config,
    edit_tensors,
    save,
    tiny_model,
    with_indexer_channels_moved,
)
from tiny_tokenizers import EOS, write_byte_tokenizer

import expertly as ex
from expertly import _core
from expertly.quantize import quantize_checkpoint

TOKENS = text(300)
# Every expert is chosen, so that rounding cannot change the routing.
COMMON = {"num_experts_per_tok": 8, "eos_token_id": EOS}
VARIANTS = {
    "deepseek_v32": {"index_topk": 16, "rope_parameters": DEEPSEEK_YARN},
    "glm_moe_dsa": {"index_topk": 16},
    "glm5_next_text": {"index_topk": 16, "indexer_types": ["full", "full", "shared"]},
    "deepseek_v4": {"index_topk": 4, "rope_parameters": YARN},
}
# The published models' heads, which on Hopper take another kernel.
_HEADS = {"num_attention_heads": 64, "num_key_value_heads": 64, "kv_lora_rank": 512, "index_n_heads": 32}
PUBLISHED_HEADS = {
    "glm_moe_dsa": _HEADS | {"index_topk": 160},
    "glm5_next_text": _HEADS | {"index_topk": 160},
    "deepseek_v4": {
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "o_groups": 8,
        "sliding_window": 128,
        "index_n_heads": 64,
    },
}
each_family = pytest.mark.parametrize("family", VARIANTS)
each_backend = pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "cuda"))]
)


def sparse_model(family, seed=0, **overrides):
    return tiny_model(family, seed, **COMMON | VARIANTS[family] | overrides)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family, seed=0):
        model = sparse_model(family, seed)
        return model, write_byte_tokenizer(save(model, tmp_path_factory.mktemp(family)))

    return make


def row_errors(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def typical_error(actual, expected):
    """A token whose choice of entries differs is far off, so the median judges."""
    return float(np.median(row_errors(actual, expected)))


def their_attention(model, trace):
    """The output of each sparse layer's attention, when transformers is given our inputs."""
    outputs, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".self_attn") and hasattr(module, "q_a_proj"):
            layer = int(name.split(".")[-2])
            given = {"hidden_states": torch.tensor(trace.attention_input[layer][None]).to(model.dtype)}
            hooks += [
                module.register_forward_pre_hook(
                    lambda _, __, k, given=given: ((), k | given), with_kwargs=True
                ),
                module.register_forward_hook(lambda _, __, y, layer=layer: outputs.update({layer: y[0][0]})),
            ]
    model(torch.tensor([TOKENS]))
    for hook in hooks:
        hook.remove()
    return list(outputs), torch.stack(list(outputs.values())).float()


def attention_errors(model, llm):
    """[sparse layers, tokens]. The prompt comes in chunks, with three decoded tokens among them."""
    trace = llm.trace(TOKENS, [100, 1, 1, 1, 90])
    layers, expected = their_attention(model, trace)
    return row_errors(trace.attention_output[layers], expected)


@each_family
@each_backend
def test_attention_matches_transformers(family, backend, checkpoint):
    model, folder = checkpoint(family)
    errors = attention_errors(model, ex.LLM(folder, backend=backend))
    assert np.quantile(errors, 0.75, axis=1).max() < 0.01
    assert np.median(errors[:, 100:103]) < 0.01  # which were decoded


@pytest.mark.parametrize(
    ("family", "kv_format", "limit"),
    [*((each, "bf16", 0.01) for each in PUBLISHED_HEADS), ("deepseek_v4", "fp8", 0.08)],
)
def test_heads_of_the_published_sizes(family, kv_format, limit, device, tmp_path):
    model = sparse_model(family, **PUBLISHED_HEADS[family])
    errors = attention_errors(model, ex.LLM(save(model, tmp_path), device, kv_format=kv_format))
    assert np.quantile(errors, 0.75, axis=1).max() < limit


@each_family
def test_the_choice_differs_no_more_often_than_in_transformers_own_bf16(
    family, device, tmp_path, record_property
):
    """With zero queries, attention averages the chosen values, so one other entry changes it by a fifth."""
    model = sparse_model(family)
    for name, weight in model.named_parameters():
        if name.endswith("self_attn.q_b_proj.weight"):
            weight.zero_()
    trace = ex.LLM(save(model, tmp_path), device).trace(TOKENS)
    layers, expected = their_attention(model, trace)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    ours, theirs = (
        float((row_errors(outputs, expected) > 0.05).mean())
        for outputs in (trace.attention_output[layers], their_attention(model, trace)[1])
    )
    record_property("tokens whose choice differs", (ours, theirs))
    assert ours <= max(1.5 * theirs, 0.02)


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        *((family, {"index_topk": 512}) for family in VARIANTS),
        ("deepseek_v32", {"index_topk": 17}),
        ("deepseek_v32", {"indexer_rope_interleave": True}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("glm5_next_text", {"index_topk": 12}),
        ("deepseek_v4", {"sliding_window": 11}),
    ],
    ids=str,
)
def test_dense_attention_or_a_wrong_pairing_fails(family, wrong, checkpoint, tmp_path):
    model, folder = checkpoint(family)
    config = read_config(folder)
    config.get("text_config", config).update(wrong)
    llm = ex.LLM(write_tensors(tmp_path, read_tensors(folder), config), "cpu")
    assert np.median(attention_errors(model, llm), axis=1).max() > 0.03


def test_a_wrong_pairing_in_deepseek_v4s_indexer_fails(checkpoint, tmp_path):
    """Its config has no key for the pairing. The last 32 channels rotate."""
    model = checkpoint("deepseek_v4")[0]

    def error(first):
        moved = with_indexer_channels_moved(model, 128, first, 32)
        errors = attention_errors(model, ex.LLM(save(moved, tmp_path / str(first)), "cpu"))
        return np.quantile(errors, 0.75, axis=1).max()

    assert error(0) < 0.01 and error(96) > 0.03


@pytest.mark.parametrize(
    "keys", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}], ids=str
)
def test_each_spelling_of_shared_indexers(keys, checkpoint, tmp_path):
    folder = checkpoint("glm_moe_dsa")[1]
    edit_config(write_tensors(tmp_path, read_tensors(folder), read_config(folder)), ["indexer_types"], **keys)
    np.testing.assert_array_equal(*(ex.LLM(each, "cpu").logits(TOKENS[:40]) for each in (folder, tmp_path)))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk"),
        ("deepseek_v32", {"index_head_dim": 32}, "64 elements rotate, and the indexer's heads have 32"),
        ("deepseek_v32", {"index_n_heads": 1 << 24}, "indexer of 16777216 heads of 128 is too large"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "layer 0 shares an indexer"),
        ("glm_moe_dsa", {"indexer_types": ["full", "half", "full"]}, "indexer_types"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "as long as the model has layers"),
        ("glm5_next_text", {"index_kpool": 6, "index_topk": 18}, "index_kpool.*powers of two"),
        ("glm5_next_text", {"index_topk": 18}, "a multiple of index_kpool"),
        ("glm5_next_text", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ("glm5_next_text", {"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 2, 1]}, "0, 4 or 128"),
        ("deepseek_v4", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("deepseek_v4", {"o_groups": 3}, "a divisor of num_attention_heads"),
    ],
)
def test_a_config_that_cannot_run_is_named(family, changes, cause, checkpoint, tmp_path):
    config = read_config(checkpoint(family)[1])
    config.get("text_config", config).update(changes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ex.Error, match=cause):
        _core.inspect(tmp_path, None)


@pytest.mark.parametrize(
    ("family", "kv_format"),
    [*((each, "bf16") for each in VARIANTS), *((each, "fp8") for each in VARIANTS if each != "deepseek_v32")],
)
def test_bits_survive_chunking_prefix_hits_and_preemption(family, kv_format, checkpoint, device):
    engine = functools.partial(
        ex.LLM, checkpoint(family)[1], device, batch_invariant=True, kv_format=kv_format
    )
    cramped, roomy = engine(cache_tokens=512, step_tokens=50), engine()
    assert_bits_survive_preemption(cramped, roomy, TOKENS, (130, 120, 133, 58, 0))


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
@each_backend
def test_an_fp8_cache_stays_near_transformers(family, backend, checkpoint):
    model, folder = checkpoint(family)
    errors = attention_errors(model, ex.LLM(folder, backend=backend, kv_format="fp8"))
    assert np.quantile(errors, 0.75, axis=1).max() < 0.08


def test_a_hash_table_must_be_loaded_and_then_keeps_its_value(checkpoint, device, tmp_path):
    model = tiny_model("deepseek_v4")
    llm = ex.LLM(save(model, tmp_path), device)
    llm.sleep(weights=True)
    llm.wake()
    refit(llm, model.named_parameters())  # with no buffers
    table = model.model.layers[0].mlp.gate.tid2eid
    np.testing.assert_array_equal(llm.trace(TOKENS[:50]).experts[:, 0], table[TOKENS[:50]])
    other = table.roll(1, 0)
    with llm.refit(partial=True) as update:
        update.load({"model.layers.0.mlp.topk.tid2eid": other})  # as miles spells it
    np.testing.assert_array_equal(llm.trace(TOKENS[:50]).experts[:, 0], other[TOKENS[:50]])
    with edit_tensors(tmp_path) as tensors:
        del tensors[next(name for name in tensors if name.endswith("tid2eid"))]
    with pytest.raises(ex.Error, match=r"missing tensors: .*tid2eid"):
        ex.LLM(tmp_path, device)


def test_a_step_longer_than_a_slice_keeps_its_bits(device, tmp_path):
    """With this many heads, MLA takes 256 tokens at a time."""
    widths = dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8)
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1024)
    folder = save(sparse_model("deepseek_v32", num_hidden_layers=1, **widths | heads), tmp_path)
    whole, cut = (ex.LLM(folder, device, batch_invariant=True, step_tokens=size) for size in (300, 200))
    np.testing.assert_array_equal(whole.logits(TOKENS), cut.logits(TOKENS))


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "glm5_next_text"])
def test_an_mtp_head_has_an_indexer_of_its_own(family, device, tmp_path):
    """GLM's last layer shares one here, and its head must not."""
    options = COMMON | VARIANTS[family]
    shares = {"indexer_types": ["full", "full", "shared"]} if family == "glm_moe_dsa" else {}
    model = tiny_model(family, **options | shares)
    for layer in decoder_of(model).layers:  # so that no near tie in the model changes the head's inputs
        layer.self_attn.o_proj.weight.zero_()
    head = head_for(model, **options)
    llm = ex.LLM(save_with_head(model, head, tmp_path), device, **SMALL, draft="mtp", draft_tokens=3)
    assert np.median(head_errors(llm, functools.partial(head.draft_logits, model), text(55))) < 0.03


@pytest.mark.parametrize(
    ("family", "kv_format"), [*((each, "bf16") for each in VARIANTS), ("deepseek_v4", "fp8")]
)
def test_drafts_change_no_token_and_no_bit(family, kv_format, checkpoint, device, tmp_path):
    model = checkpoint(family)[0]
    write_byte_tokenizer(save_with_head(model, head_for(model, **COMMON | VARIANTS[family]), tmp_path))
    llm = ex.LLM(tmp_path, device, **SMALL, kv_format=kv_format, draft="mtp", draft_tokens=3)
    assert answers(llm) == answers(ex.LLM(tmp_path, device, **SMALL, kv_format=kv_format))
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


@each_family
def test_ranks_match_one(family, checkpoint):
    def logits(ranks):
        return ex.LLM(checkpoint(family)[1], "cpu", max_sequences=1, ranks=ranks).logits(TOKENS[:140])

    assert typical_error(on_ranks(3, logits), logits(1)) < 0.02


def test_more_sequences_than_the_windows_have_pages_for(device, tmp_path):
    """With a long context, the windows get few pages, and so decide how many sequences run."""
    folder = save(sparse_model("deepseek_v4", max_position_embeddings=8192), tmp_path)
    llm = ex.LLM(folder, device, batch_invariant=True, cache_tokens=20_000)
    prompts, params = [text(3, seed) for seed in range(200)], sampled(3, return_experts=True)
    assert max(llm.stats().running for _ in llm.stream(prompts, params)) < 200
    together = llm.generate(prompts, params)
    assert bits(together[-1].outputs[0]) == bits(complete(llm, prompts[-1], params))
    assert_idle(llm)


@each_family
def test_a_refit_by_live_or_published_names_equals_the_load(family, checkpoint, device):
    llm = ex.LLM(checkpoint(family)[1], device, random_weights=True)
    for seed, tensors in [
        (1, checkpoint(family, 1)[0].state_dict()),
        (0, read_tensors(checkpoint(family)[1])),
    ]:
        llm.sleep(weights=True)
        llm.wake()
        refit(llm, tensors)
        np.testing.assert_array_equal(
            llm.logits(TOKENS), ex.LLM(checkpoint(family, seed)[1], device).logits(TOKENS)
        )


KEPT = re.compile(r"embed|head|gate\.weight|weights_proj|compress|visual|eh_proj|\.(b|[fg]_[ab])_proj")
V4_KEYS = {
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "expert_dtype": "fp4",
    "qk_rope_head_dim": 32,
}


def as_published(family, source, folder):
    """Block FP8, but for the matrices that the makers keep. Returns what the tensors decode to."""
    layout = LAYOUTS[
        {"deepseek_v32": "block-ue8m0-as-f32", "deepseek_v4": "block-e8m0"}.get(family, "block-f32")
    ]
    stored, decoded, config = {}, read_tensors(source), read_config(source)
    if family == "deepseek_v4":
        decoded = {deepseeks_name(name): tensor for name, tensor in decoded.items()}
        for key in (
            "layer_types",
            "mlp_layer_types",
            "compress_rates",
            "rope_parameters",
            "partial_rotary_factor",
        ):
            del config[key]
        config |= V4_KEYS | {"rope_scaling": {key: YARN[key] for key in YARN.keys() - {"rope_theta"}}}
    for name, tensor in decoded.items():
        if tensor.ndim != 2 or not name.endswith(".weight") or KEPT.search(name):
            stored[name] = tensor
            continue
        four_bit = family == "deepseek_v4" and ".experts." in name
        pieces, decoded[name] = (LAYOUTS["deepseek-mxfp4"] if four_bit else layout).encode(tensor)
        stored |= {name.removesuffix("weight") + suffix: piece for suffix, piece in pieces.items()}
    layout.declare(write_tensors(folder, stored), config, [])
    return decoded


@each_family
def test_published_formats_load_and_export(family, checkpoint, device, tmp_path):
    model, source = checkpoint(family)
    decoded = as_published(family, source, published := tmp_path / "published")
    plain = {key: value for key, value in read_config(published).items() if key != "quantization_config"}
    theirs, report = type(model).from_pretrained(
        write_tensors(tmp_path / "decoded", decoded, plain),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    llm = ex.LLM(published, device)
    if family == "deepseek_v4":
        assert _core.inspect(published / "config.json", None).bytes_by_format == llm.info.bytes_by_format
    errors = attention_errors(theirs.requires_grad_(False), llm)
    # A GPU also rounds activations to FP8, the indexer's too, so its choice differs far more often.
    assert np.quantile(errors, 0.75) < 0.02 if device == "cpu" else np.quantile(errors, 0.25) < 0.12

    quantize_checkpoint(published, tmp_path / "export", "bf16")
    exported = read_tensors(tmp_path / "export")
    assert exported.keys() == decoded.keys()
    for name, tensor in decoded.items():
        torch.testing.assert_close(exported[name].double(), tensor.double(), rtol=2**-8, atol=0)


@each_family
def test_a_published_head_loads_and_exports(family, checkpoint, device, tmp_path):
    """Its layer has the formats of the model's, and DeepSeek-V4's two projections are FP8 too."""
    model, head = checkpoint(family)[0], head_for(checkpoint(family)[0], **COMMON | VARIANTS[family])
    source = save_with_head(model, head, tmp_path / "source")
    decoded = as_published(family, source, published := tmp_path / "published")
    quantize_checkpoint(published, export := tmp_path / "export", "bf16")
    assert read_tensors(export).keys() == decoded.keys()
    assert _core.inspect(export / "config.json", None).has_mtp_head

    llm = ex.LLM(published, device, **SMALL, draft="mtp", draft_tokens=3)
    errors = head_errors(llm, functools.partial(head.draft_logits, model), text(3))
    assert np.median(errors) < 0.25  # the reference has the weights before they were quantised
    if family == "deepseek_v4":
        announced = ex.LLM(published, device, **SMALL, draft="mtp", random_weights=True)
        assert announced.info.bytes_by_format == llm.info.bytes_by_format
