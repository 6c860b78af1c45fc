"""Qwen4's block-sparse attention, with a budget far below the prompts' lengths, and its n-gram table."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from command_line import output
from engine_support import assert_bits_survive_preemption, text
from family_judge import median_row_error
from published import fp8, read_config, read_tensors, write_tensors
from refit_support import refit
from test_drafts import SMALL, answers, head_errors
from test_ranks_shares import on_ranks
from tiny_heads import WideHead, save_with_head
from tiny_models import QWEN4, randomized, save, tiny_config, tiny_model, with_indexer_channels_moved
from tiny_tokenizers import EOS, write_byte_tokenizer

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder
from expertly.quantize import quantize_checkpoint

FAMILY = "qwen4_exp_text"
# Every expert is chosen, so that rounding cannot change the routing. With the models' four index heads, a
# sixteenth of the scores would tie at zero, and transformers breaks ties in no fixed way.
OPTIONS = {"num_experts_per_tok": 8, "indexer_n_heads": 8}
TOKENS = text(200)
TABLE = "model.layers.2.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(budget=16):
        model = tiny_model(FAMILY, **OPTIONS, indexer_budget=budget)
        return model, write_byte_tokenizer(save(model, tmp_path_factory.mktemp("qwen4")))

    return make


def their_logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def their_attention(model, trace):
    """Its output when it is given our input."""
    attention, outputs = model.model.layers[1].self_attn, []
    given = torch.tensor(trace.attention_input[1])[None].to(model.dtype)
    with (
        attention.register_forward_pre_hook(lambda _, inputs: (given, *inputs[1:])),
        attention.register_forward_hook(lambda _, __, y: outputs.append(y[0][0].float().numpy())),
    ):
        model(torch.tensor([TOKENS]), use_cache=False)
    return outputs[0]


def attention_errors(model, llm):
    """Of each token. The prompt comes in chunks, with four decoded tokens among them."""
    trace = llm.trace(TOKENS, [100, 1, 1, 1, 1, 50])
    return row_errors(trace.attention_output[1], their_attention(model, trace))


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "cuda"))]
)
def test_attention_matches_transformers(backend, checkpoint):
    model, folder = checkpoint()
    errors = attention_errors(model, ex.LLM(folder, backend=backend))
    assert (errors > 0.03).mean() < 0.08
    assert np.quantile(errors, 0.85) < 0.01 and np.median(errors[100:104]) < 0.01  # which were decoded


def test_the_choice_differs_no_more_often_than_in_transformers_own_bf16(checkpoint, device, record_property):
    """Another choice of one block in four changes a token's output by far more than rounding does."""
    model, folder = checkpoint()
    trace, rounded = ex.LLM(folder, device).trace(TOKENS), copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = their_attention(model, trace)
    ours, theirs = (
        float((row_errors(outputs, expected) > 0.05).mean())
        for outputs in (trace.attention_output[1], their_attention(rounded, trace))
    )
    record_property("tokens whose choice differs", (ours, theirs))
    assert ours <= max(1.5 * theirs, 0.02)


@pytest.mark.parametrize(
    "wrong", [{"indexer_budget": 512}, {"indexer_budget": 20}, {"indexer_compress_ratio": 2}], ids=str
)
def test_dense_attention_or_other_blocks_fail(wrong, checkpoint, tmp_path):
    model, folder = checkpoint()
    write_tensors(tmp_path, read_tensors(folder), read_config(folder) | wrong)
    assert np.median(attention_errors(model, ex.LLM(tmp_path, "cpu"))) > 0.1


def test_a_wrong_pairing_in_the_indexer_fails(checkpoint, tmp_path):
    """The first channels rotate, and the last do not."""
    model = checkpoint()[0]

    def error(first):
        moved = with_indexer_channels_moved(model, 128, first, 16)
        return np.quantile(attention_errors(model, ex.LLM(save(moved, tmp_path / str(first)), "cpu")), 0.85)

    assert error(112) < 0.01 and error(0) > 0.1


@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
def test_bits_survive_chunking_prefix_hits_and_preemption(kv_format, checkpoint, device):
    """Steps of 7 tokens are shorter than the convolution's reach, and end inside the index's blocks."""
    engine = functools.partial(ex.LLM, checkpoint()[1], device, batch_invariant=True, kv_format=kv_format)
    cramped, roomy = engine(cache_tokens=448, step_tokens=7), engine()
    assert_bits_survive_preemption(cramped, roomy, TOKENS, (130, 120, 123, 58, 0))


def test_drafts_change_no_token_and_no_bit(checkpoint, device, tmp_path):
    model, folder = checkpoint()
    write_byte_tokenizer(save_with_head(model, WideHead(model, **OPTIONS, indexer_budget=16), tmp_path))
    expected = answers(ex.LLM(folder, device, **SMALL))
    for draft in ("lookup", "mtp"):
        llm = ex.LLM(tmp_path, device, **SMALL, draft=draft, draft_tokens=4)
        assert answers(llm) == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_the_head_is_sparse_and_normalises_its_streams_as_one(device, tmp_path):
    model = tiny_model(FAMILY, **OPTIONS, indexer_budget=16)
    model.model.layers[1].self_attn.o_proj.weight.zero_()  # so that no near tie changes the head's inputs
    model.model.layers[2].mlp.experts.down_proj.mul_(32)  # so that the streams differ in size
    head = WideHead(model, **OPTIONS, indexer_budget=16)
    llm = ex.LLM(save_with_head(model, head, tmp_path), device, **SMALL, draft="mtp", draft_tokens=3)

    def error(reference):
        return np.median(head_errors(llm, functools.partial(reference.draft_logits, model), text(55)))

    assert error(head) < 0.015
    assert error(WideHead(model, **OPTIONS)) > 0.03  # a dense one
    head.hnorm.group_size = model.config.hidden_size
    assert error(head) > 0.03


def test_an_ngram_does_not_reach_past_an_end_token(checkpoint, device, tmp_path):
    model, folder = checkpoint(512)
    tokens = [EOS if i % 7 in (0, 1, 4) else token for i, token in enumerate(TOKENS[:60])]
    expected = their_logits(model, tokens)
    assert row_errors(ex.LLM(folder, device).logits(tokens), expected).max() < 0.03
    write_tensors(tmp_path, read_tensors(folder), read_config(folder) | {"eos_token_id": 256})
    assert median_row_error(ex.LLM(tmp_path, "cpu").logits(tokens), expected) > 0.1


@pytest.mark.parametrize("name", ["layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"])
def test_a_hash_that_is_not_the_configs_is_refused(name, checkpoint, tmp_path):
    folder = checkpoint()[1]
    tensors = read_tensors(folder)
    tensors[TABLE.replace("ngram_embedding", name)][-1] += 2
    with pytest.raises(ex.Error, match=f"{name} holds .* and the config gives"):
        ex.LLM(write_tensors(tmp_path, tensors, read_config(folder)), "cpu")


@pytest.fixture(scope="module")
def with_fp8_table(checkpoint, tmp_path_factory):
    """Its folder, and a folder of what it decodes to. All the shards have one scale."""
    source, root = checkpoint(512)[1], tmp_path_factory.mktemp("fp8")
    tensors, names = (
        read_tensors(source),
        [f"{TABLE}.shard_{i}.weight" for i in range(QWEN4["split_ngram_parts"])],
    )
    stored, decoded = fp8(torch.cat([tensors[name] for name in names]), (0, 0), name="scale", shape=(1,))
    codes = dict(zip(names, stored["weight"].chunk(len(names)), strict=True))
    values = dict(zip(names, decoded.chunk(len(names)), strict=True))
    codes[f"{TABLE}.weight_scale"] = stored["scale"]
    return [
        write_tensors(
            root / name, {key: each.clone() for key, each in (tensors | table).items()}, read_config(source)
        )
        for name, table in (("fp8", codes), ("decoded", values))
    ]


def test_an_fp8_table_stays_fp8_through_a_refit_and_an_export(with_fp8_table, device, tmp_path):
    ours, decoded = (ex.LLM(folder, device) for folder in with_fp8_table)
    assert ours.info.host_bytes < 0.7 * decoded.info.host_bytes
    np.testing.assert_array_equal(ours.logits(TOKENS), decoded.logits(TOKENS))
    loaded = ours.checksums()
    refit(ours, tiny_model(FAMILY, 1, **OPTIONS).state_dict())
    assert ours.checksums()[f"{TABLE}.shard_1.weight"] != loaded[f"{TABLE}.shard_1.weight"]
    refit(ours, read_tensors(with_fp8_table[0]))
    assert ours.checksums() == loaded
    quantize_checkpoint(with_fp8_table[0], tmp_path, "bf16")
    assert ex.LLM(tmp_path, device).checksums() == loaded


@pytest.mark.parametrize("size", [3, 5])
def test_ranks_divide_the_table(size, with_fp8_table):
    """Five are more than its shards."""
    whole, held = ex.LLM(with_fp8_table[0], "cpu"), []

    def logits(ranks):
        llm = ex.LLM(with_fp8_table[0], "cpu", max_sequences=1, ranks=ranks)
        held.append(llm.info.host_bytes)
        return llm.logits(TOKENS[:60])

    assert median_row_error(on_ranks(size, logits), whole.logits(TOKENS[:60])) < 0.02
    assert max(held) <= whole.info.host_bytes / 2


def test_flash_nexts_table_is_not_among_its_weights():
    with config_folder(PRESETS["qwen3.8-flash-next"]) as folder:
        assert _core.inspect(folder, None).host_bytes == 128 * 2_500_012 * 160 * 2
        assert "95.37 GiB" in output("inspect", folder)


VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 160}


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen4_moe"])
def test_the_text_of_a_published_model(family, device, tmp_path):
    """With a vision tower and a head."""
    if family == "qwen4_moe":
        pytest.importorskip("transformers", minversion="5.27", reason="older ones have only qwen4_exp")
    keys = tiny_config(FAMILY, **OPTIONS).to_diff_dict()
    del keys["model_type"]
    config = transformers.AutoConfig.for_model(family, text_config=keys, vision_config=dict(VISION))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    tensors = read_tensors(save(randomized(model), tmp_path))
    head = WideHead(tiny_model(FAMILY), **OPTIONS)
    llm = ex.LLM(write_tensors(tmp_path, tensors | head.tensors()), device, draft="mtp", draft_tokens=3)
    assert median_row_error(llm.logits(TOKENS), their_logits(model)) <= 0.01
    assert max(head_errors(llm, functools.partial(head.draft_logits, model), text(9))) < 0.03
