"""`expertly serve` with command lines that were written for vLLM or SGLang."""

import json
import shlex
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from command_line import run
from engine_support import folder
from hypothesis import given
from hypothesis import strategies as st
from published import LAYOUTS, publish

import expertly as ex
from expertly.cli.foreign_flags import ALIASES, LACKING, NEEDLESS
from expertly.cli.pasted import translate


def start(line, model=None):
    """Runs the command up to where it would load and listen."""
    with (
        mock.patch("expertly.cli.serve.LLM", autospec=True) as llm,
        mock.patch("expertly.server.app.serve") as serve,
    ):
        outcome = run("serve", *shlex.split(line.replace("MODEL", str(model or folder()))))
    if outcome.status != 0:
        assert not llm.called
        return SimpleNamespace(status=outcome.status, err=outcome.err)
    names = ["model", "device", "quantize", "max_context", "memory_fraction", "batch_invariant", "ranks"]
    options = dict(zip(names, llm.call_args.args, strict=True)) | llm.call_args.kwargs
    return SimpleNamespace(status=0, err=outcome.err, options=options, settings=serve.call_args.args[1])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "MODEL --tp-size 4 --max-model-len 32K --gpu-memory-utilization=0.8 --max-num-seqs 7",
            {"ranks": 4, "max_context": 32768, "memory_fraction": 0.8, "max_sequences": 7},
        ),
        (
            "--model MODEL --tensor_parallel_size 2 --max_num_batched_tokens 1.5k",
            {"ranks": 2, "step_tokens": 1500},
        ),
        (
            "--trust-remote-code MODEL -tp 2 -dp 2 -pp 1 -O3 --max-model-len -1",
            {"ranks": 4, "attention_ranks": 2, "max_context": None},
        ),
        (
            "--model-path MODEL --tp 8 --dp 8 --enable-dp-attention --context-length 9 --max-total-tokens 64",
            {"ranks": 8, "attention_ranks": 1, "max_context": 9, "cache_tokens": 64},
        ),
        (
            "MODEL --enable-deterministic-inference --load-format dummy",
            {"batch_invariant": True, "random_weights": True},
        ),
        (
            """MODEL -sc '{"method": "ngram", "num_speculative_tokens": 3}'""",
            {"draft": "lookup", "draft_tokens": 3},
        ),
        (
            "MODEL --speculative-algorithm NGRAM --speculative-num-draft-tokens 2",
            {"draft": "lookup", "draft_tokens": 1},
        ),
        (
            "MODEL --speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
            {"draft": "mtp", "draft_tokens": 1},
        ),
        (
            """MODEL --speculative_config '{"method":"qwen3_5_mtp","model":"a/b","enforce_eager":true}'""",
            {"draft": "mtp", "draft_tokens": None},
        ),
        (
            """MODEL -sc '{"model": "a/b", "method": "eagle3", "num_speculative_tokens": 7}'""",
            {"draft": "a/b", "draft_tokens": 7},
        ),
        (
            "MODEL --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            {"draft": "mtp", "draft_tokens": 3},
        ),
        (
            "MODEL --speculative-algorithm DFLASH --speculative-draft-model-path a/b "
            "--speculative-num-draft-tokens 16",
            {"draft": "a/b", "draft_tokens": 15},
        ),
        ("MODEL --revision v2 --chat-template a.jinja", {"revision": "v2", "chat_template": "a.jinja"}),
        (
            "MODEL --base-gpu-id 3 -q fp8 --ranks 1 --tp 1",
            {"device": "cuda:3", "quantize": "fp8", "ranks": 1},
        ),
    ],
)
def test_aliases_reach_the_engine(line, expected):
    options = start(line).options
    assert options["model"] == str(folder())
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MODEL --served-model-name a b c --port 1", {"model_name": "a", "aliases": ["b", "c"], "port": 1}),
        ("--served-model-name a MODEL", {"model_name": "a", "aliases": []}),
        ("MODEL --api-key --tp", {"api_key": "--tp", "allowed_origins": [], "prefix_caching": True}),
        ("""MODEL --allowed-origins '["http://a", "*"]'""", {"allowed_origins": ["http://a", "*"]}),
        ("MODEL --allowed-origins http://a http://b", {"allowed_origins": ["http://a", "http://b"]}),
        (
            "MODEL --logprobs-mode processed_logprobs --max-logprobs -1",
            {"logprobs_mode": "processed_logprobs", "max_logprobs": -1},
        ),
        ("""MODEL --default-chat-template-kwargs '{"a": 1}'""", {"template_defaults": {"a": 1}}),
        ("MODEL --no-enable-prefix-caching", {"prefix_caching": False}),
        ("MODEL --ep 2 --enable-memory-saver", {"reported": {"ep_size": 2, "enable_memory_saver": True}}),
    ],
)
def test_settings_reach_the_server(line, expected):
    settings = start(line).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(("name", "kv_format"), [("auto", "bf16"), ("fp8", "fp8"), ("fp8_e4m3", "fp8")])
def test_the_kv_cache_dtype_reaches_the_engine(name, kv_format):
    assert start(f"MODEL --kv-cache-dtype {name}").options["kv_format"] == kv_format


def test_each_needless_flag_gets_one_line():
    flags = {
        "--enable-auto-tool-choice": "",
        "--tool-call-parser": "hermes",
        "--reasoning-parser-plugin": "absent.py",
        "--mamba-ssm-cache-dtype": "float32",
        "--no-async-scheduling": "",
        "--compilation-config": """'{"mode": 3}'""",
        "-cc.pass_config.fuse_norm": "True",
        "--calculate-kv-scales": "",
    }
    started = start("MODEL " + " ".join(f"{flag} {value}" for flag, value in flags.items()))
    assert [line.split(" is not needed: ")[0] for line in started.err.splitlines()] == [
        f"note: {f}" for f in flags
    ]
    assert started.options == start("MODEL").options


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-cache-dtype nvfp4", "bf16 or fp8"),
        ("--speculative-config.method dspark", "--draft takes mtp"),
        ("--speculative-config.method eagle3", "'eagle3' and no model"),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path a/b", "'eagle' and a model"),
        ("--speculative-num-steps 3", "no method"),
        ("--speculative-config 7", "JSON object"),
        ("--pipeline-parallel-size 2", "--ranks"),
        ("--dtype float16", "BF16"),
        ("--nnodes 2", "RAY_ADDRESS"),
        ("--enable-lora", "merge"),
        ("--hf-overrides '{}'", "config.json"),
        ("--tp 2 --ranks 3", "make 2"),
        ("--tp 4 --dp 3 --enable-dp-attention", "must divide"),
        ("--tp two", "number of GPUs"),
        ("--reasoning-parser", "needs a value"),
        ("--max-model-length 5", "No such option"),
        ("--quantization awq", "--quantize"),
        ("--logprobs-mode raw_logits", "processed"),
        ("--allowed-origins '[1]'", "JSON list"),
        ("--default-chat-template-kwargs []", "JSON object"),
        ("""--default-chat-template-kwargs '{"tokenize": false}'""", "leave it out"),
        ("--generation-config absent", "generation_config.json"),
        ("""--override-generation-config '{"num_beams": 4}'""", "num_beams"),
        ("""--override-generation-config '{"top_p": 7}'""", "top_p"),
        ("--config absent.yaml", "cannot read"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_before_loading(flags, cause):
    started = start(f"MODEL {flags}")
    assert started.status != 0 and cause in started.err


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    lines = ["max-num-seqs: 5", "port: 7", "enable-prefix-caching: false", "served-model-name: [a, b]"]
    lines += ["async-scheduling: true", "compilation-config: {mode: 3}", "enable-lora: false"]
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    started = start(f"MODEL --port 9 --config {tmp_path / 'a.yaml'}")
    assert (started.options["max_sequences"], started.settings.port) == (5, 9)
    assert (started.settings.prefix_caching, started.settings.aliases) == (False, ["b"])


def test_quantization_leaves_a_quantised_checkpoint_as_it_is(tmp_path):
    publish(folder(), tmp_path, LAYOUTS["ct-tensor"])
    started = start("MODEL --quantization fp8", tmp_path)
    assert started.options["quantize"] is None and "not needed" in started.err


def test_sampling_defaults_are_named_until_they_are_asked_for(tmp_path):
    model = shutil.copytree(folder(), tmp_path / "model")
    chosen = {"temperature": 0.6, "top_k": 20, "top_p": 1.0, "max_new_tokens": 9, "do_sample": True}
    (model / "generation_config.json").write_text(json.dumps(chosen), encoding="utf-8-sig")
    plain = start("MODEL", model)
    assert plain.settings.sampling_defaults == {}
    assert "(temperature 0.6, top_k 20, max_tokens 9) need --generation-config auto" in plain.err
    assert start("MODEL --generation-config vllm", model).err == ""

    auto = start("""MODEL --generation-config auto --override-generation-config '{"top_k": 5}'""", model)
    assert (auto.settings.sampling_defaults, auto.err) == (
        {"temperature": 0.6, "top_k": 5, "max_tokens": 9},
        "",
    )
    assert start(f"MODEL --generation-config {model}").settings.sampling_defaults["top_k"] == 20


WORDS = [
    *ALIASES,
    *NEEDLESS,
    *LACKING,
    "--model",
    "--ranks",
    "--served-model-name",
    "--",
    "-",
    "2",
    "=",
    "x=",
    "",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=6))
def test_any_words_are_translated_or_refused(words):
    try:
        assert "--" in translate(words, {"--ranks": True, "--served-model-name": True}).arguments
    except ex.Error as error:
        assert any(word.partition("=")[0] in str(error) for word in words if word.startswith("-"))
