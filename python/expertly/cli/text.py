"""`generate` and `chat`."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from expertly import LLM, Error, Piece, SamplingParams
from expertly.cli import options


def generate(
    model: options.Model,
    prompts: Annotated[
        list[str], typer.Option("--prompt", "-p", help="Repeat it for a batch; - reads stdin.")
    ],
    chat: Annotated[bool, typer.Option("--chat", help="Ask each prompt through the chat template.")] = False,
    system: options.System = None,
    max_tokens: options.MaxTokens = 128,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    seed: options.Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. May repeat.")] = None,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    max_context: options.MaxContext = None,
    memory_fraction: options.MemoryFraction = 0.9,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
) -> None:
    """Continue a text, or answer it with --chat."""
    if system is not None and not chat:
        raise Error("--system needs --chat")
    params = SamplingParams(max_tokens, temperature, top_p, top_k, seed, stop)
    prompts = [_read_stdin() if prompt == "-" else prompt for prompt in prompts]
    llm = _load(model, device, quantize, max_context, memory_fraction, quantize_head, draft, draft_tokens)
    inputs = [llm.chat_prompt([*_opening(system), _turn("user", p)]) if chat else p for p in prompts]
    _print_in_order(llm.stream(inputs, params), [""] * len(prompts) if chat else prompts)


def chat(
    model: options.Model,
    system: options.System = None,
    max_tokens: options.MaxTokens = 1024,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    seed: options.Seed = None,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    max_context: options.MaxContext = None,
    memory_fraction: options.MemoryFraction = 0.9,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
) -> None:
    """Talk to a model, a line at a time. /clear starts again; /exit or Ctrl-D ends."""
    params = SamplingParams(max_tokens, temperature, top_p, top_k, seed)
    llm = _load(model, device, quantize, max_context, memory_fraction, quantize_head, draft, draft_tokens)
    history = _opening(system)
    llm.chat_prompt([*history, _turn("user", "Hello")])  # a model that cannot chat says so at once
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        typer.secho("/clear starts again, Ctrl-C stops a reply, Ctrl-D ends.", dim=True, err=True)

    while (line := _read_line("> " if interactive else "")) not in (None, "/exit"):
        if line == "/clear":
            history = _opening(system)
        elif line:
            try:
                asked = [*history, _turn("user", line)]
                reply = _print_in_order(llm.stream([llm.chat_prompt(asked)], params), [""])[0]
                history = [*asked, _turn("assistant", reply)]
            except (Error, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print()
                if isinstance(error, Error):
                    complain(error)


def complain(message: object, kind: str = "error") -> None:
    print(f"{kind}:", " ".join(str(message).splitlines()), file=sys.stderr)


def _load(
    model: str,
    device: str,
    quantize: str | None,
    max_context: int | None,
    memory_fraction: float,
    head: str | None,
    draft: str | None,
    draft_tokens: int | None,
) -> LLM:
    positional = model, device, quantize, max_context, memory_fraction
    return LLM(*positional, quantize_head=head, draft=draft, draft_tokens=draft_tokens)


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [_turn("system", system)]


def _read_stdin() -> str:
    try:
        return sys.stdin.read()
    except UnicodeDecodeError as error:
        raise Error(f"standard input is not text: {error}") from None


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise Error(f"standard input is not text: {error}") from None


def _print_in_order(pieces: Iterable[Piece], leads: Sequence[str]) -> list[str]:
    """Streams the first unfinished text while the later ones gather. A terminal also gets each one's lead."""
    texts = [""] * len(leads)
    finished = [False] * len(leads)
    current = 0
    printed: int | None = None
    for piece in pieces:
        if piece.error:
            raise Error(piece.error)
        texts[piece.index] += piece.text
        finished[piece.index] = piece.finish_reason is not None
        while current < len(texts):
            if printed is None and sys.stdout.isatty():
                typer.secho(leads[current], dim=True, nl=False)
            print(texts[current][printed:], end="", flush=True)
            printed = len(texts[current])
            if not finished[current]:
                break
            current, printed = current + 1, None
            print("\n" if current < len(texts) else "", flush=True)
    return texts
