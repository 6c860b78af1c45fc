"""The subcommands of `expertly bench`."""

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from expertly import LLM, Error, SamplingParams, _core
from expertly.bench.cards import READ_BYTES_PER_S, card
from expertly.bench.presets import PRESETS, checkpoint_or_preset
from expertly.cli import options
from expertly.cli.generation_config import json_object
from expertly.report import print_facts

app = typer.Typer(
    no_args_is_help=True,
    help="Measure a layer, attention, a model, a start, a server or a refit. Lists look like 1-4,8,64.",
)

Formats = Annotated[str, Option("--formats", "--format", help=f"A list of {options.FORMATS}.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs after the warm-up; the median is shown.")]


@app.command()
def layer(
    shapes: Annotated[
        str | None,
        Option(
            "--shapes",
            "--shape",
            help="Names such as qwen3-30b-a3b or deepseek-v3, or HIDDENxWIDTHxEXPERTSxTOPK.",
        ),
    ] = None,
    formats: Formats = "bf16,fp8",
    tokens: Annotated[
        str | None, Option(help="Token counts: 1,8,64, and on a GPU 512,4096,16384 too.")
    ] = None,
    skew: Annotated[float, Option(min=0, help="The Zipf exponent of the experts' popularity.")] = 0.0,
    situ: Annotated[
        bool, Option("--situ", help="Kimi K3's activation in place of SwiGLU, with no peer.")
    ] = False,
    backend: Annotated[str, Option(help="auto, cpu, cuda, hopper or mega.")] = "auto",
    peers: Annotated[Path | None, Option(help="Other kernels' times, as in bench/peers.tsv.")] = None,
    output: Annotated[Path | None, Option(help="Also write the rows to this TSV file.")] = None,
    device: options.Device = "auto",
) -> None:
    """Time the routed experts against PyTorch on a GPU, or against transformers on the CPU."""
    device = _core.resolve_device(device)
    on_cpu = device == "cpu"
    if peers and (skew or on_cpu):
        raise Error("the peers were measured on a GPU with no skew, so --peers needs a GPU and no --skew")
    counts = _counts("--tokens", tokens or ("1,8,64" if on_cpu else "1,8,64,512,4096,16384"))
    names = _formats(formats, also="mxfp4-fp8")
    _require_torch(device, ["transformers"] if on_cpu else [])
    from expertly.bench import layer, layer_table, workload

    shapes = shapes or ",".join(workload.CPU_SHAPES if on_cpu else workload.GPU_SHAPES)
    chosen = {name: workload.parse_shape(name) for name in shapes.split(",")}
    known = layer_table.read_peers(peers, card(device)) if peers else None
    print(f"{_core.hardware(device)}; microseconds a call")
    setup = layer.Setup(device, backend, skew, situ)
    layer_table.report(layer.measure(chosen, names, counts, setup), known, output)


@app.command()
def attention(
    shapes: Annotated[
        str | None, Option("--shapes", "--shape", help="Models' names; by default, all.")
    ] = None,
    prompt_tokens: Annotated[str, Option(help="A list of prompt lengths.")] = "1024,8192",
    step_tokens: Annotated[
        int, Option(min=1, help="Shorter prompts are read this many tokens at once.")
    ] = 8192,
    batch: Annotated[str, Option(help="A list of batch sizes for decoding.")] = "64",
    context: Annotated[str, Option(help="A list of context lengths for decoding.")] = "8192",
    kv_format: options.KvFormat = "bf16",
    device: options.Device = "auto",
) -> None:
    """Time prompt and decode attention against PyTorch's scaled_dot_product_attention."""
    device = _core.resolve_device(device)
    prompts = _counts("--prompt-tokens", prompt_tokens)
    batches, contexts = _counts("--batch", batch), _counts("--context", context)
    _require_torch(device)
    from expertly.bench.attention import SHAPES, Work, table

    fp8 = kv_format == "fp8"
    works = [Work(max(step_tokens // length, 1), length, length == 1, fp8) for length in prompts]
    works += [Work(sequences, length, True, fp8) for sequences in batches for length in contexts]
    print(f"{_core.hardware(device)}; microseconds a call")
    for line in table(shapes.split(",") if shapes else list(SHAPES), works, device):
        print(line)


@app.command()
def model(
    model: options.ModelOrPreset = "deepseek-v2-lite",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    batch: Annotated[str, Option(help="A list of batch sizes.")] = "1",
    prompt_tokens: Annotated[int, Option(min=1, help="In each prompt.")] = 512,
    output_tokens: Annotated[int, Option(min=1, help="For each prompt.")] = 128,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Return the sampled tokens' log-probabilities.")
    ] = False,
    logprobs_mode: Annotated[
        str | None, Option(help="raw, tempered or processed. It implies --logprobs.")
    ] = None,
    return_experts: Annotated[bool, Option("--return-experts", help="Of every token.")] = False,
    return_candidates: Annotated[
        bool, Option("--return-candidates", help="The tokens that each was drawn from.")
    ] = False,
    repeats: Repeats = 3,
    batch_invariant: Annotated[bool, Option("--batch-invariant", help="The same bits in any batch.")] = False,
    fp8_activations: Annotated[bool, Option("--fp8-activations", help="For MXFP4 experts.")] = False,
    kv_format: options.KvFormat = "bf16",
    random_weights: options.RandomWeights = False,
    device: options.Device = "auto",
    max_context: options.MaxContext = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    simulated_acceptance: Annotated[
        float | None, Option(help="Keep each draft with this chance, right or wrong: for random weights.")
    ] = None,
) -> None:
    """Time loading, reading prompts and decoding, by the wall clock."""
    from expertly.bench.model import measure

    params = SamplingParams(
        output_tokens,
        temperature,
        top_p,
        top_k,
        ignore_eos=True,
        logprobs=0 if logprobs or logprobs_mode else None,
        logprobs_mode=logprobs_mode or "raw",
        return_experts=return_experts,
        return_candidates=return_candidates,
    )
    facts = measure(
        model,
        _counts("--batch", batch),
        prompt_tokens,
        params,
        repeats=repeats,
        device=_core.resolve_device(device),
        quantize=quantize,
        quantize_head=quantize_head,
        max_context=max_context,
        random_weights=random_weights,
        batch_invariant=batch_invariant,
        fp8_activations=fp8_activations,
        kv_format=kv_format,
        draft=draft,
        draft_tokens=draft_tokens,
        simulated_acceptance=simulated_acceptance,
    )
    print_facts(facts, width=11)


@app.command()
def sweep(
    model: options.ModelOrPreset = "deepseek-v2-lite",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    batch: Annotated[str, Option(help="A list of batch sizes.")] = "1-64",
    context: Annotated[int, Option(min=1, help="The tokens that each sequence has read.")] = 1024,
    seconds: Annotated[float, Option(min=0, help="Time each batch size for at least this long.")] = 0.025,
    batch_invariant: Annotated[bool, Option("--batch-invariant", help="The same bits in any batch.")] = False,
    kv_format: options.KvFormat = "bf16",
    random_weights: options.RandomWeights = False,
    device: options.Device = "auto",
) -> None:
    """Time a decoding step at each batch size, beside the memory's limit, and find cliffs."""
    from expertly.bench import sweep

    batches = sorted(set(_counts("--batch", batch)))
    with checkpoint_or_preset(model, random_weights) as (folder, random_weights):
        llm = LLM(
            folder,
            device,
            quantize,
            batch_invariant=batch_invariant,
            quantize_head=quantize_head,
            kv_format=kv_format,
            random_weights=random_weights,
        )
    print(f"{model} ({', '.join(llm.info.bytes_by_format)}) on {_core.hardware(llm.device)}")
    steps = sweep.measure(llm, batches, context, seconds)
    for line in sweep.table(steps, READ_BYTES_PER_S.get(card(llm.device))):
        print(line)


@app.command()
def start(
    model: Annotated[
        str, typer.Argument(help=f"A checkpoint; or, to write one, a config.json or {', '.join(PRESETS)}.")
    ] = "deepseek-v2-lite",
    directory: Annotated[Path | None, Option(help="Where to write it; it is removed afterwards.")] = None,
    repeats: Annotated[int, Option(min=1, help="Processes to start, one after another.")] = 1,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
) -> None:
    """Time a fresh process, from its start to its first token."""
    from expertly.bench.start import measure

    if quantize:
        _core.parse_format(quantize)  # before the files are written
    print_facts(measure(model, directory, repeats, device, quantize), width=13)


@app.command()
def serve(
    url: Annotated[str, Option(help="An OpenAI-compatible server, such as http://127.0.0.1:8000.")],
    model: Annotated[str | None, Option(help="By default, the first in /v1/models.")] = None,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    streams: Annotated[int, Option(min=1, help="Requests in flight at once.")] = 32,
    requests: Annotated[int | None, Option(min=1, help="In all; by default, four for each stream.")] = None,
    prompts: Annotated[
        str, Option(help="ids or text, for completions; or chat, responses or messages.")
    ] = "ids",
    prompt_tokens: Annotated[int, Option(min=1, help="In each prompt; for text, words.")] = 512,
    output_tokens: Annotated[int, Option(min=1, help="For each prompt.")] = 128,
    vocab_size: Annotated[int, Option(min=2, help="Prompts' ids are below this.")] = 10_000,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    logprobs: Annotated[int | None, Option(min=0, help="Ask for this many top log-probabilities.")] = None,
    ignore_eos: Annotated[bool, Option(help="Ask the server to go on past an end token.")] = True,
    extra: Annotated[str, Option(help="A JSON object of more fields for each request.")] = "{}",
    timeout: Annotated[float, Option(min=0.001, help="Seconds of silence that fail a request.")] = 600,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time streamed requests to a running server."""
    from expertly.bench import serve, serve_client

    # Only what was asked for is sent, since not every server knows every field.
    fields: dict[str, Any] = {"max_tokens": output_tokens, "temperature": temperature}
    fields |= {"top_p": top_p} if top_p != 1 else {}
    fields |= {"top_k": top_k} if top_k else {}
    fields |= {"ignore_eos": True} if ignore_eos else {}
    if logprobs is not None:
        if prompts in ("responses", "messages"):
            raise Error(f"--logprobs cannot be combined with --prompts {prompts}")
        fields |= (
            {"logprobs": True, "top_logprobs": logprobs} if prompts == "chat" else {"logprobs": logprobs}
        )
    fields |= json_object("--extra", extra)
    load = serve.Load(streams, requests or 4 * streams, prompts, prompt_tokens, vocab_size, fields)
    figures = serve.measure(serve_client.Server(url, api_key, timeout), model, load)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print_facts(serve.facts(figures))
    if figures["failed"]:
        raise Error(f"{figures['failed']} of {load.requests} requests failed")


@app.command()
def refit(
    model: Annotated[str, typer.Argument(help="The preset, or any qwen3_moe config.")] = "qwen3-30b-a3b",
    formats: Formats = "fp8,nvfp4",
    repeats: Repeats = 3,
    soak: Annotated[int, Option(min=2, help="Refits of a two-layer model, to watch its memory.")] = 100,
    device: options.Device = "auto",
) -> None:
    """Time refits from BF16 buckets, and watch the memory that they and sleep take and give."""
    device, names = _core.resolve_device(device), _formats(formats)
    _require_torch(device)
    from expertly.bench.refit import measure

    print_facts(measure(model, names, repeats, soak, device), width=26)


def _counts(option: str, text: str) -> list[int]:
    counts: list[int] = []
    for item in text.split(","):
        found = re.fullmatch(r"(\d{1,8})(?:-(\d{1,4}))?", item.strip())
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < first <= last <= 1 << 24:
            raise Error(f"{option} is {text!r}, and must be counts or ranges with commas, such as 1-4,8,64")
        counts += range(first, last + 1)
    return counts


def _formats(text: str, also: str | None = None) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name != also:
            _core.parse_format(name)
    return names


def _require_torch(device: str, others: Sequence[str] = ()) -> None:
    if missing := [name for name in ("torch", *others) if find_spec(name) is None]:
        raise Error(f"this benchmark needs more packages: pip install {' '.join(missing)}")
    import torch

    if device != "cpu":
        if not torch.cuda.is_available():
            raise Error(f"this benchmark needs PyTorch on {device}, and {torch.__version__} sees no GPU")
        torch.cuda.set_device(device)
