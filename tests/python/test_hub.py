"""Resolving model names, with the real Hub client and a small stand-in for the Hub."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from engine_support import engine
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled
from tiny_drafts import Eagle
from tiny_heads import Head, save_with_head
from tiny_models import save, tiny_model

import expertly as ex
from expertly import _core
from expertly.arguments import filled
from expertly.bench.presets import PRESETS, checkpoint_or_preset, config_folder
from expertly.errors import Error
from expertly.hub import resolve
from expertly.quantize import quantize_checkpoint

COMMIT = "1" * 40
INDEX = "model.safetensors.index.json"
CONFIGS = {"config.json", "generation_config.json", "hf_quant_config.json"}
TEXT = {"tokenizer.json", "tiktoken.model", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
SHARDS = {"model-1.safetensors", "model-[2].safetensors"}
UNWANTED = {
    "README.md",
    "modeling.py",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "consolidated.safetensors.index.json",
    "original/config.json",
    "original/model.safetensors",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        files = next(
            (own for repo, own in self.server.files_by_repo.items() if repo in path), self.server.files
        )
        if "org/gated/resolve" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/absent-branch" in path:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "org/unknown" in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            data = files[path.partition(f"{COMMIT}/")[2]]
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {name: name.encode() for name in CONFIGS | TEXT | SHARDS | UNWANTED}
        server.files[INDEX] = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
        server.files_by_repo = {}  # for those that differ
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_local_paths_are_returned_as_they_are(tmp_path):
    config, link = tmp_path / "tiny.json", tmp_path / "link"
    config.write_text("{}")
    link.symlink_to(tmp_path)
    assert resolve(str(link)) == link
    assert resolve(config, weights=False) == config
    with pytest.raises(Error, match=r"tiny\.json' is a file"):
        resolve(config)


@pytest.mark.parametrize("name", ["", "./absent", "/absent/model", "a/b/c", "x" * 5000], ids=lambda s: s[:20])
def test_missing_folder(name):
    with pytest.raises(Error, match="does not exist"):
        resolve(name)


def test_downloads_only_what_is_needed():
    assert names(resolve("org/model", weights=False)) == CONFIGS
    folder = resolve("org/model")
    assert names(folder) == CONFIGS | TEXT | SHARDS | {INDEX}
    assert resolve(folder) == folder


def test_a_single_weight_file(hub):
    del hub.files[INDEX]
    hub.files["model.safetensors"] = b"weights"
    assert names(resolve("org/model")) == CONFIGS | TEXT | {"model.safetensors"}


def test_offline_mode(monkeypatch):
    folder = resolve("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve("org/model") == resolve("org/model", weights=False) == folder
    (folder / "model-1.safetensors").unlink()
    for name in ("org/model", "org/other"):
        with pytest.raises(Error, match=f"{name}.*not fully cached"):
            resolve(name)


def test_no_network(hub):
    folder = resolve("org/model")
    hub.shutdown()
    hub.server_close()
    assert resolve("org/model") == folder
    with pytest.raises(Error, match=r"org/other.*cannot be downloaded"):
        resolve("org/other")


@pytest.mark.parametrize(
    ("name", "message"), [("org/unknown", "neither a folder nor"), ("org/gated", "gated")]
)
def test_refused_repositories(name, message):
    with pytest.raises(Error, match=f"'{name}' is {message}"):
        resolve(name)


@pytest.mark.parametrize(
    ("absent", "named"),
    [("config.json", "config.json"), ("model-1.safetensors", "model-1"), (INDEX, "model.safetensors")],
)
def test_incomplete_repositories(hub, absent, named):
    del hub.files[absent]
    with pytest.raises(Error, match=f"has no {named}"):
        resolve("org/model")


@pytest.mark.parametrize("index", [b"{", b"{}", b'{"weight_map": []}', b'{"weight_map": {"a": 1}}'])
def test_damaged_index(hub, index):
    hub.files[INDEX] = index
    with pytest.raises(Error, match=INDEX):
        resolve("org/model")


def test_no_progress_bars_unless_asked_for_and_downloading(capfd):
    before = are_progress_bars_disabled()
    resolve("org/model", progress=False)
    resolve("org/model", progress=True)
    assert capfd.readouterr() == ("", "")
    assert are_progress_bars_disabled() == before


def test_an_unknown_revision():
    with pytest.raises(Error, match="has no revision 'absent-branch'"):
        ex.LLM("org/model", "cpu", revision="absent-branch")


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in names(folder)}


def test_a_draft_comes_by_its_id(hub, tmp_path):
    hub.files = files_of(draft := Eagle().save(tmp_path / "draft"))
    folder = save(tiny_model("qwen3_5_moe_text"), tmp_path / "model")
    by_id, local = (ex.LLM(folder, "cpu", max_sequences=1, draft=each) for each in ("org/draft", draft))
    assert by_id.checksums() == local.checksums()
    assert "draft.fc.weight" in by_id.checksums()


def test_a_draft_comes_beside_a_model_that_is_partly_cached(hub, tmp_path):
    hub.files = files_of(save(tiny_model("qwen3_5_moe_text"), tmp_path / "model", max_shard_size="1MB"))
    with pytest.raises(Error, match="max_sequences"):
        ex.LLM("org/model", "cpu", max_sequences=0)
    assert list(tmp_path.glob(f"cache/**/{INDEX}"))
    hub.files_by_repo = {"org/draft": files_of(Eagle().save(tmp_path / "draft"))}
    assert "draft.fc.weight" in ex.LLM("org/model", "cpu", max_sequences=1, draft="org/draft").checksums()


def test_only_the_cpu_is_refused_fp8_activations_before_the_download():
    options = filled(_core.LlmOptions(), fp8_activations=True, device="cuda:0")
    with config_folder(PRESETS["gpt-oss-20b"]) as folder:
        _core.check_options(folder / "config.json", options)
        with pytest.raises(Error, match="cannot run fp8_activations"):
            _core.check_options(folder / "config.json", filled(options, device="cpu"))


def test_a_head_that_the_config_does_not_announce_is_downloaded(hub, tmp_path):
    model = tiny_model("qwen3_next")
    hub.files = files_of(save_with_head(model, Head(model), tmp_path / "model"))
    assert ex.LLM("org/model", "cpu", max_sequences=1, draft="mtp").info.has_mtp_head


SMALL = {
    "model_type": "mixtral",
    **dict.fromkeys(
        ["num_hidden_layers", "num_attention_heads", "num_local_experts", "num_experts_per_tok"], 2
    ),
    **dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"], 64),
}


@pytest.mark.parametrize(
    ("changes", "use", "cause"),
    [
        ({"model_type": "gpt2"}, lambda out: ex.LLM("org/model", "cpu"), "unknown model family"),
        ({"model_type": "gpt2"}, lambda out: ex.load_moe("org/model", 0), "unknown model family"),
        (
            {"model_type": "gpt2"},
            lambda out: quantize_checkpoint("org/model", out, "fp8"),
            "unknown model family",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, lambda out: ex.LLM("org/model", "cpu"), "awq"),
        (
            {"hidden_size": 2**16, "intermediate_size": 2**24, "head_dim": 64},
            lambda out: ex.LLM("org/model", "cpu"),
            "not enough memory",
        ),
        ({}, lambda out: ex.LLM("org/model", "cpu", max_context=65), "max_context"),
        ({}, lambda out: ex.LLM("org/model", "cpu", max_sequences=0), "max_sequences"),
        ({}, lambda out: ex.LLM("org/model", "cpu", step_tokens=10**6), "step_tokens"),
        (
            {"max_position_embeddings": 512},
            lambda out: ex.LLM("org/model", "cpu", max_context=512, cache_tokens=64),
            "more than cache_tokens",
        ),
        (
            {"model_type": "gpt2"},
            lambda out: ex.LLM("org/model", "cpu", draft="org/draft"),
            "unknown model family",
        ),
        ({"model_type": "gpt2"}, lambda out: engine("cpu").refit_from("org/model"), "unknown model family"),
        (
            {"model_type": "gpt2"},
            lambda out: checkpoint_or_preset("org/model", False).__enter__(),
            "unknown model family",
        ),
        ({}, lambda out: ex.LLM("org/model", "cpu", backend="hoper"), "unknown backend"),
        ({}, lambda out: ex.LLM("org/model", "cpu", ranks=2), "need Ray"),
        ({}, lambda out: ex.LLM("org/model", "cpu", ranks=4, attention_ranks=3), "must divide"),
        ({}, lambda out: ex.LLM("org/model", "cpu", draft="mtp"), "runs none for this mixtral"),
        ({}, lambda out: ex.LLM("org/model", "cpu", draft="lookup", draft_tokens=16), "must be 1 to 15"),
        ({}, lambda out: ex.LLM("org/model", "cpu", memory_fraction=1.5), "above 0 and at most 1"),
        ({}, lambda out: ex.LLM("org/model", "cpu", draft=Eagle().save(out.parent / "eagle")), "vocabulary"),
        ({}, lambda out: ex.LLM("org/model", "cpu", kv_format="int4"), "kv_format"),
        ({}, lambda out: ex.load_moe("org/model", 2), "no layer 2"),
        ({}, lambda out: quantize_checkpoint("org/model", out.parent, "fp8"), "already exists"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_any_weights_come(changes, use, cause, hub, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    hub.files = {"config.json": json.dumps(SMALL | changes).encode(), "model.safetensors": b"weights"}
    with pytest.raises(Error, match=cause):
        use(tmp_path / "out")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
