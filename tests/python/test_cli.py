import io
import json
import re
import signal
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from command_line import facts, output, refusal, run
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import save, tiny_config, tiny_model
from tiny_tokenizers import write_byte_tokenizer

import expertly as ex
from expertly.cli.text import _print_in_order

COMMAND = [sys.executable, "-m", "expertly"]
SHORT = ("--max-tokens", 8, "--device", "cpu")
PARAMS = ex.SamplingParams(max_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_model("qwen3_moe", vocab_size=260, max_position_embeddings=32768)
    return write_byte_tokenizer(save(model, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def llm(folder):
    return ex.LLM(folder, "cpu")


def texts(results):
    return [result.outputs[0].text for result in results]


def turn(role, content):
    return {"role": role, "content": content}


def test_generate_prints_each_continuation_in_order(folder, device):
    expected = texts(ex.LLM(folder, device, max_context=64).generate(["one", "and two"], PARAMS))
    options = ("--max-tokens", 8, "--device", device, "--max-context", 64)
    assert expected[0] != expected[1]
    assert output("generate", folder, "-p", "one", "-p", "and two", *options) == "\n\n".join(expected) + "\n"


def test_generate_passes_its_options_on(folder):
    params = ex.SamplingParams(8, temperature=1.5, top_p=0.9, top_k=50, seed=3)
    [expected] = texts(ex.LLM(folder, "cpu", "int4").generate("from stdin", params))
    options = ("--temperature", 1.5, "--top-p", 0.9, "--top-k", 50, "--seed", 3, "--quantize", "int4")
    assert output("generate", folder, "-p", "-", *SHORT, *options, stdin="from stdin") == expected + "\n"


def test_generate_ends_at_a_stop_string(folder, llm):
    [whole] = texts(llm.generate("one", PARAMS))
    printed = output("generate", folder, "-p", "one", "--stop", whole[-1], *SHORT)
    assert printed == whole.partition(whole[-1])[0] + "\n"


def test_generate_can_apply_the_chat_template(folder, llm):
    [expected] = texts(llm.chat([turn("system", "Be brief"), turn("user", "Hi")], PARAMS))
    assert output("generate", folder, "-p", "Hi", "--chat", "--system", "Be brief", *SHORT) == expected + "\n"


def test_chat_remembers_until_it_is_cleared(folder, llm):
    [first] = texts(llm.chat([turn("user", "a")], PARAMS))
    [second] = texts(llm.chat([turn("user", "a"), turn("assistant", first), turn("user", "b")], PARAMS))
    printed = output("chat", folder, *SHORT, stdin="a\n\nb\n/clear\na\n/exit\nunread\n")
    assert printed == f"{first}\n{second}\n{first}\n"


@given(
    st.lists(st.lists(st.text("ab", max_size=2), min_size=1, max_size=4), min_size=1, max_size=4), st.data()
)
def test_interleaved_streams_are_printed_whole(streams, data):
    left = [list(stream) for stream in streams]
    order = data.draw(st.permutations([i for i, stream in enumerate(streams) for _ in stream]))
    pieces = (ex.Piece(i, 0, left[i].pop(0), None if left[i] else "length") for i in order)
    with redirect_stdout(io.StringIO()) as out:
        _print_in_order(pieces, [""] * len(streams))
    assert out.getvalue() == "\n\n".join(map("".join, streams)) + "\n"


def test_inspect_checks_a_checkpoint(folder):
    shown = facts("inspect", folder)
    assert shown["family"] == "qwen3_moe"
    assert shown["router"] == "top 3 by softmax, normalised"
    assert shown["tensors"] == "names and shapes checked"
    assert shown["KV cache"].startswith("1 KiB a token")  # 2 layers, keys and values, 2 heads of 64, BF16


def test_inspect_counts_only_the_window_of_a_sliding_layer(tmp_path):
    tiny_config("gpt_oss", sliding_window=128).save_pretrained(tmp_path)
    assert (
        facts("inspect", tmp_path)["KV cache"] == "1 KiB a token, 320 KiB for a full context"
    )  # 512 and 128


def test_inspect_needs_only_a_config(tmp_path):
    tiny_config("deepseek_v3", n_group=4, topk_group=2).save_pretrained(tmp_path)
    shown = facts("inspect", tmp_path / "config.json", "--quantize", "nvfp4")
    assert shown["router"] == "top 3 by sigmoid, from 2 of 4 groups by top2_sum, normalised, scaled by 1.5"
    assert shown["attention"].startswith("MLA")
    assert "nvfp4" in shown["formats"]
    assert "config alone" in shown["tensors"]


def test_inspect_says_why_a_model_cannot_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "two\nlines"}))
    assert "unknown model family 'two lines'" in refusal("inspect", tmp_path)


def test_quantize_writes_a_checkpoint_and_shows_its_errors(folder, tmp_path):
    errors = [
        float(e.rstrip("%")) for e in facts("quantize", folder, tmp_path / "q", "--format", "fp8").values()
    ]
    assert len(errors) >= 2
    assert all(2 < error < 3.3 for error in errors)  # three bits of mantissa give 2.7%
    assert "fp8" in facts("inspect", tmp_path / "q")["formats"]
    assert output("generate", tmp_path / "q", "-p", "one", *SHORT).endswith("\n")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--quantize", "fp7"], "fp7"),
        (["--device", "tpu"], "tpu"),
        (["--max-tokens", -1], "max_tokens is -1"),
        (["--max-tokens", 10**30], "max_tokens"),
        (["--temperature", "nan"], "temperature"),
        (["--max-context", 2], "the prompt has 3 tokens"),
        (["--system", "x"], "--chat"),
        (["-p", ""], "empty"),
        (["-p", "\udcff"], "text"),
    ],
)
def test_a_bad_option_is_one_line(folder, options, named):
    assert named in refusal("generate", folder, "-p", "one", "--device", "cpu", *options)


def test_a_bad_model_is_one_line(folder, tmp_path):
    assert "does not exist" in refusal("generate", tmp_path / "absent", "-p", "one")
    assert "config.json" in refusal("chat", tmp_path)
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    assert "no tokenizer" in refusal("chat", tmp_path, "--device", "cpu")


@pytest.mark.parametrize("command", ["", "generate", "chat", "inspect", "quantize", "bench model"])
def test_help(command):
    assert "Usage" in output(*command.split(), "--help")


def test_a_usage_mistake_has_its_own_status():
    assert run("generate").status == 2


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_stopping_early_is_quiet(folder, ending):
    arguments = ["generate", folder, "-p", "one", "--max-tokens=30000", "--temperature=2", "--device=cpu"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(60) == (130 if ending == "interrupt" else 1)
        assert process.stderr.read() == b""


def test_inspect_imports_nothing_heavy(folder):
    command = [sys.executable, "-X", "importtime", "-m", "expertly", "inspect", folder]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "expertly._core" in imports
    assert not re.findall(r"\| +(torch|transformers|huggingface_hub)$", imports, re.MULTILINE)
