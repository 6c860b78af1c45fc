"""Drafts change no token and no bit, and each kind of head is the one that its makers trained."""

import functools
import itertools
import json
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from command_line import facts, output, refusal, run
from engine_support import assert_idle, complete, sampled, text
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_drafts import Dflash, Eagle
from tiny_heads import FAMILIES, WIDE, head_for, save_with_head
from tiny_models import VOCABULARY, edit_config, edit_tensors, save, tiny_model
from tiny_tokenizers import EOS, write_byte_tokenizer

import expertly as ex
from expertly import _core
from expertly.quantize import quantize_checkpoint

HYBRID = "qwen3_5_moe_text"
SMALL = {"batch_invariant": True, "max_sequences": 8, "cache_tokens": 448, "step_tokens": 100}
HOT = 2.0  # noise then decides most tokens, so a random head that shares it is right about half of the time
FEW = [3, 5]  # with only these allowed, so is a greedy one
UNCOMPARED = dict.fromkeys(["cached_tokens", "queue_seconds"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family=HYBRID, seed=0, **overrides):
        # Every expert is chosen, so that rounding cannot change the routing.
        overrides = {"num_experts_per_tok": 8, "eos_token_id": EOS} | overrides
        model = tiny_model(family, seed, **overrides)
        head = head_for(model, seed + 1, **overrides)
        return model, head, write_byte_tokenizer(save_with_head(model, head, tmp_path_factory.mktemp(family)))

    return make


def head_errors(llm, reference, prompt):
    """Of each draft's logits, in the steps of a generation that keeps some drafts and rejects others."""
    params = sampled(20, temperature=0, allowed_token_ids=FEW, frequency_penalty=1.0)
    tokens = prompt + complete(llm, prompt, params).token_ids
    errors = []
    for length, flat in _core.head_logits(llm._native, prompt, params._native()).items():
        logits, drafts = np.reshape(flat, (-1, VOCABULARY)), []
        for row in logits:
            said = tokens[len(prompt) : length] + drafts
            drafts.append(max(FEW, key=lambda token: row[token] - said.count(token)))
        if length + len(drafts) < len(tokens):
            expected = reference(tokens[:length], drafts).numpy()
            known = np.isfinite(expected[0])  # an EAGLE-3 draft has a smaller vocabulary
            assert np.isneginf(logits[:, ~known]).all()
            logits, expected = logits[:, known], expected[:, known]
            errors += list(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))
    assert len(errors) >= 12
    return errors


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_matches_transformers_layers(family, checkpoint, device):
    model, head, folder = checkpoint(family)
    llm = ex.LLM(folder, device, **SMALL | {"step_tokens": 40}, draft="mtp", draft_tokens=3)
    for prompt in (text(1), text(55)):
        assert max(head_errors(llm, functools.partial(head.draft_logits, model), prompt)) < 0.03
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_padding_of_a_step_with_drafts_changes_no_bit(checkpoint, device):
    """A graph pads 33 sequences to 34."""
    folder, prompts = checkpoint(HYBRID)[2], [text(3, seed) for seed in range(33)]
    options = SMALL | {"max_sequences": 36, "step_tokens": 256, "cache_tokens": 4096}
    plain = ex.LLM(folder, device, **options)
    drafting = ex.LLM(folder, device, **options, draft="mtp", draft_tokens=2)
    assert drafting.generate(prompts, sampled(8)) == plain.generate(prompts, sampled(8))
    assert drafting.stats().drafted_tokens > 0


def test_a_head_still_has_the_page_that_the_models_window_has_left(checkpoint, device):
    """The first token after 75 sees positions 64 to 75, and the head starts one before it."""
    model, head, folder = checkpoint("deepseek_v4")
    llm = ex.LLM(folder, device, **SMALL, draft="mtp", draft_tokens=3)
    assert max(head_errors(llm, functools.partial(head.draft_logits, model), text(75))) < 0.015


def test_a_head_drafts_through_an_fp8_copy_of_the_output_head(checkpoint, device):
    """E4M3 keeps four bits, so its rounding errors are about 2.7% of the weights, and of a GPU's inputs."""
    model, head, folder = checkpoint("glm4_moe", hidden_size=256)
    llm = ex.LLM(folder, device, **SMALL, draft="mtp", draft_tokens=3)
    errors = head_errors(llm, functools.partial(head.draft_logits, model), text(20))
    assert 0.02 < np.median(errors) < 0.05


SEPARATE = {
    "eagle3": Eagle,
    "eagle3.1": functools.partial(Eagle, fc_norm=True, norm_output=True),
    "speculators": functools.partial(Eagle, speculators=True, norm_before_residual=True, norm_before_fc=True),
    "dflash": Dflash,
}


@pytest.mark.parametrize("kind", SEPARATE)
def test_a_separate_draft_matches_transformers_layers(kind, checkpoint, device, tmp_path):
    (model, _, folder), draft = checkpoint(), SEPARATE[kind]()
    options = SMALL | {"step_tokens": 40, "draft": draft.save(tmp_path / kind), "draft_tokens": 3}
    llm = ex.LLM(folder, device, **options)
    for prompt in (text(1), text(55)):
        assert max(head_errors(llm, functools.partial(draft.draft_logits, model), prompt)) < 0.03
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("eagle3", {"vocab_size": 300}, "vocabulary of 300 tokens, and the model one of 288"),
        ("eagle3", {"hidden_size": 128}, "hidden size of 128, and the model one of 160"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}}, "layer 3, .* has 3"),
        ("eagle3", {"fc_norm": True}, r"missing tensors: draft\.fc_norm\.0"),
        ("eagle3", {"draft_vocab_size": None}, "neither an EAGLE-3 nor a DFlash"),
        ("dflash", {"num_target_layers": 40}, "made for 40 layers, and the model has 3"),
        ("dflash", {"block_size": 3}, "draft_tokens is 3, and must be 1 to 2"),
        ("dflash", {"dflash_config": {"mask_token_id": 288, "target_layer_ids": [0, 1]}}, "mask_token_id"),
    ],
)
def test_a_draft_for_another_model_is_refused(kind, changes, cause, checkpoint, tmp_path):
    draft = edit_config(SEPARATE[kind]().save(tmp_path / kind), **changes)
    with pytest.raises(ex.Error, match=cause):
        ex.LLM(checkpoint()[2], "cpu", **SMALL, draft=draft, draft_tokens=3)


def traffic():
    """More requests than fit at once, with shared prefixes, a prompt of one token, and every option."""
    options = [
        {"logprobs": 3, "return_experts": True},
        {"temperature": 0, "allowed_token_ids": FEW, "presence_penalty": 0.3},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "logprobs_mode": "tempered"},
        {"top_p": 0.9, "top_k": 100, "min_p": 0.01, "logprobs_mode": "processed", "return_ranks": True},
        {"stop_token_ids": range(0, 256, 16), "min_tokens": 9, "ignore_eos": False},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}, "ignore_eos": False},
        {"allowed_token_ids": range(97, 101), "stop": "abc", "bad_words": ["dd"], "n": 3},
        {"prompt_logprobs": 1, "logit_bias": {7: 9.0}},
    ]
    prompts = [text(1), text(30, 1), text(110), text(130), text(62, 2), text(9, 3), text(100), text(64)]
    params = [sampled(45 + 3 * i, **{"temperature": HOT, "seed": i} | each) for i, each in enumerate(options)]
    return prompts, params


def answers(llm):
    """The second turns start from what the first ones left in the prefix cache, among their drafts."""
    prompts, params = traffic()
    first = llm.generate(prompts, params)
    turns = [result.prompt_token_ids + result.outputs[0].token_ids + [1] for result in first]
    second = [llm.generate([turn], sampled(6, temperature=HOT))[0] for turn in turns[::-1]]
    assert_idle(llm)
    return [
        (result.prompt_logprobs, vars(each) | {"experts": np.asarray(each.experts).tolist(), **UNCOMPARED})
        for result in first + second
        for each in result.outputs
    ]


@pytest.mark.parametrize(
    ("family", "kv_format"),
    [
        (HYBRID, "bf16"),
        (HYBRID, "fp8"),
        ("deepseek_v3", "bf16"),
        ("nemotron_h", "bf16"),
        ("kimi_linear", "bf16"),
        ("gemma4_text", "bf16"),
    ],
)
def test_drafts_change_no_token_and_no_bit(family, kv_format, checkpoint, device, tmp_path):
    if family in FAMILIES:
        folder = checkpoint(family, num_experts_per_tok=3)[2]
        drafters = [("mtp", 3), ("mtp", None), ("lookup", 2)]
    else:
        folder = write_byte_tokenizer(save(tiny_model(family, eos_token_id=EOS), tmp_path))
        drafters = [("lookup", 4)]
    if family == HYBRID:
        drafters += [(Eagle().save(tmp_path / "eagle3"), 2), (Dflash().save(tmp_path / "dflash"), None)]
    expected = answers(ex.LLM(folder, device, **SMALL, kv_format=kv_format))
    preemptions = 0  # whether one engine has any depends on how many drafts it chooses
    for draft, count in drafters:
        llm = ex.LLM(folder, device, **SMALL, kv_format=kv_format, draft=draft, draft_tokens=count)
        assert answers(llm) == expected, (draft, count)
        stats = llm.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
        assert stats.cached_tokens > 0
        preemptions += stats.preemptions
    assert preemptions > 0


@pytest.fixture(scope="module")
def engines(checkpoint, device, tmp_path_factory):
    """One without drafts, one with a random head, one whose head overflows, and one with lookup."""
    model, head, folder = checkpoint(num_experts_per_tok=3)
    with edit_tensors(bad := save_with_head(model, head, tmp_path_factory.mktemp("overflowing"))) as tensors:
        tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].sign() * 1e38
    kinds = [(folder, None), (folder, "mtp"), (write_byte_tokenizer(bad), "mtp"), (folder, "lookup")]
    return [ex.LLM(source, device, **SMALL, draft=draft) for source, draft in kinds]


REQUESTS = st.tuples(
    st.builds(text, st.sampled_from([1, 2, 59, 63, 64, 65, 125]), st.integers(0, 1)),
    st.builds(
        sampled,
        st.integers(1, 24),
        temperature=st.sampled_from([0, HOT]),
        seed=st.integers(0, 3),
        allowed_token_ids=st.sampled_from([None, FEW]),
        frequency_penalty=st.sampled_from([0, 0.5]),
    ),
)


@settings(max_examples=12)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=4),
    counts=st.lists(st.sampled_from([0, 1, 3, 7, None]), min_size=1, max_size=4),
    mode=st.sampled_from(["in_place", "retract"]),
)
def test_any_drafter_gives_the_same_bits_across_pauses(engines, requests, counts, mode):
    """Each pause also changes the number of drafts, so steps with none follow steps that kept several."""
    (plain, *drafting), (prompts, params) = engines, map(list, zip(*requests, strict=True))
    expected = [(r.outputs[0].token_ids, r.outputs[0].logprobs) for r in plain.generate(prompts, params)]
    for llm in drafting:
        made, next_counts = [([], []) for _ in requests], itertools.cycle(counts)
        for count, piece in enumerate(llm.stream(prompts, params)):
            made[piece.index][0].append(piece.token_id)
            made[piece.index][1].append(piece.logprob)
            if count % 12 == 0:
                llm.pause(mode)
                _core.set_draft_tokens(llm._native, next(next_counts))
                llm.resume()
        assert made == expected
        assert_idle(llm)


def test_a_head_shares_the_models_noise(checkpoint, device):
    """With noise of its own, a random head would be right about once in a vocabulary."""
    llm = ex.LLM(checkpoint()[2], device, **SMALL, draft="mtp", draft_tokens=1)
    complete(llm, text(5), sampled(100, temperature=HOT))
    assert llm.stats().accepted_tokens > llm.stats().drafted_tokens / 3


@pytest.mark.parametrize("attention_ranks", [2, 1])
@pytest.mark.parametrize("family", [HYBRID, *WIDE])
def test_ranks_draft_alike(family, attention_ranks, checkpoint):
    """With two attention groups, one is idle and serves the head's experts."""
    on_ranks = pytest.importorskip("test_ranks_shares").on_ranks

    def generate(ranks, **options):
        llm = ex.LLM(
            checkpoint(family)[2], "cpu", ranks=ranks, attention_ranks=attention_ranks, **SMALL, **options
        )
        made = complete(llm, text(50), sampled(30, temperature=HOT))
        assert (llm.stats().accepted_tokens > 0) == bool(options)
        return [made.token_ids, made.logprobs]

    assert on_ranks(2, functools.partial(generate, draft="mtp")) == on_ranks(2, generate)


def sums(llm, of_head):
    return {name: value for name, value in llm.checksums().items() if name.startswith("mtp.") == of_head}


@pytest.mark.parametrize("family", [HYBRID, *WIDE])
def test_a_refit_may_leave_the_head_out(family, checkpoint, device):
    model, head, folder = checkpoint(family, seed=7)
    fresh = ex.LLM(folder, device, **SMALL, draft="mtp", draft_tokens=2)
    llm = ex.LLM(checkpoint(family)[2], device, **SMALL, draft="mtp", draft_tokens=2)
    stale, params = sums(llm, of_head=True), sampled(30, temperature=HOT)
    assert stale != sums(fresh, of_head=True)
    for drops_weights in (False, True):
        llm.sleep(weights=drops_weights)
        llm.wake()
        with llm.refit() as refit:
            refit.load(model.state_dict())
        assert (sums(llm, of_head=True), sums(llm, of_head=False)) == (stale, sums(fresh, of_head=False))
        assert complete(llm, text(9), params) == complete(fresh, text(9), params)

    with llm.refit(partial=True) as refit:
        refit.load(head.tensors())
    assert max(head_errors(llm, functools.partial(head.draft_logits, model), text(9))) < 0.03


@pytest.mark.parametrize("family", [HYBRID, "deepseek_v3", "nemotron_h", "glm5_next_text", *WIDE])
def test_an_export_keeps_the_head(family, checkpoint, tmp_path):
    source = checkpoint(family)[2]
    quantize_checkpoint(source, tmp_path / "out", "fp8-channel")
    exported = ex.LLM(tmp_path / "out", "cpu", **SMALL, draft="mtp")
    assert exported.checksums() == ex.LLM(source, "cpu", "fp8-channel", **SMALL, draft="mtp").checksums()
    assert _core.inspect(tmp_path / "out" / "config.json", None).has_mtp_head


def test_a_head_may_lie_inside_the_model(checkpoint, tmp_path):
    """Trainers that keep the head make it a module of the decoder."""
    model, head, folder = checkpoint()
    with edit_tensors(save(model, tmp_path)) as tensors:
        tensors |= {f"model.{name}": tensor for name, tensor in head.tensors().items()}
    inside, beside = (ex.LLM(each, "cpu", **SMALL, draft="mtp") for each in (tmp_path, folder))
    assert inside.checksums() == beside.checksums()


def test_a_missing_head_is_named(checkpoint, tmp_path):
    def refuse(folder, cause, draft="mtp"):
        with pytest.raises(ex.Error, match=cause):
            ex.LLM(folder, "cpu", **SMALL, draft=draft)

    model, head, _ = checkpoint()
    refuse(save(model, tmp_path / "headless"), r"the checkpoint has no mtp\.fc\.weight")
    refuse(tmp_path / "headless", "draft is 'medusa', and must be mtp, lookup", "medusa")
    refuse(save(tiny_model("mixtral"), tmp_path / "mixtral"), "runs none for this mixtral model")
    refuse(save(tiny_model("gemma4_text"), tmp_path / "gemma"), "runs none for this gemma4_text model")
    v4 = edit_config(save(tiny_model("deepseek_v4"), tmp_path / "v4"), num_nextn_predict_layers=1)
    refuse(v4, r"the checkpoint has no mtp\.0\.h_proj\.weight")
    assert "draft" not in facts("inspect", edit_config(v4, dspark_target_layer_ids=[0]) / "config.json")
    with edit_tensors(folder := save_with_head(model, head, tmp_path / "broken")) as tensors:
        del tensors["mtp.norm.weight"]
    refuse(folder, r"missing tensors: mtp\.norm\.weight")
    assert ex.LLM(folder, "cpu", **SMALL).info.has_mtp_head
    assert "draft" not in facts("inspect", tmp_path / "headless")


def test_the_command_line_takes_drafts(checkpoint):
    folder = checkpoint()[2]
    assert "--draft mtp" in facts("inspect", folder)["draft"]
    common = ["--device", "cpu", "--max-context", 128, "--max-tokens", 8]
    for command in (["generate", folder, "-p", "Hi"], ["chat", folder]):
        said = output(*command, *common, stdin="Hi\n")
        assert output(*command, *common, "--draft", "mtp", "--draft-tokens", 2, stdin="Hi\n") == said
        assert "needs a draft" in refusal(*command, *common, "--draft-tokens", 2)


def test_the_server_says_that_there_is_a_head(checkpoint):
    def announce(_llm, _settings, announce):
        announce("http://127.0.0.1:1")

    command = ["serve", checkpoint()[2], "--device", "cpu", "--max-context", 64]
    with mock.patch("expertly.server.app.serve", announce):
        assert "--draft mtp" in run(*command).err
        assert run(*command, "--speculative-config", '{"method": "mtp"}').err.startswith("Serving")


def test_a_simulated_acceptance_says_so(checkpoint, device):
    model = ["bench", "model", checkpoint()[2] / "config.json", "--random-weights", "--device", device]
    sizes = ["--prompt-tokens", 8, "--output-tokens", 41, "--repeats", 1, "--max-context", 64]
    shown = facts(*model, *sizes, "--draft", "mtp", "--draft-tokens", 3, "--simulated-acceptance", 1)
    assert "simulated" in shown["batch 1"]
    assert shown["drafts"].startswith("simulated: 4.00 tokens a step")
    assert "needs a draft" in refusal(*model, *sizes, "--simulated-acceptance", 1)


def test_the_benchmark_changes_its_drafts_between_streams(checkpoint, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "drafts.py"))["main"]
    config = json.loads((checkpoint()[2] / "config.json").read_text())
    loads = [main.__globals__["Load"](streams, 2, range(1, 4)) for streams in (1, 4)]
    small = {"PRESETS": {"small": config}, "LOADS": loads, "PROMPT_TOKENS": 8, "MAX_CONTEXT": 256}
    with mock.patch.dict(main.__globals__, small):
        main("small", None, "cpu")
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[streams, count] for streams in "14" for count in [*"0123", "None", "None"]]
