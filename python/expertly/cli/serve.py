"""`serve`."""

import json
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

from expertly import LLM, Error, _core, hub
from expertly.bench.presets import config_folder, find_preset
from expertly.cli import generation_config as generation
from expertly.cli import options
from expertly.cli.pasted import translate
from expertly.cli.text import complain
from expertly.sampling import MAX_CHOICES, MAX_LOGPROBS
from expertly.server.settings import Settings


class ServeCommand(TyperCommand):
    """Takes vLLM's and SGLang's flags too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        own = {name: not each.is_flag for each in known for name in (*each.opts, *each.secondary_opts)}
        try:
            translation = translate(args, own)
        except Error as error:
            complain(error)
            raise typer.Exit(2) from None
        for refusal in translation.refusals:
            complain(refusal)
        if translation.refusals:
            raise typer.Exit(2)
        for note in dict.fromkeys(translation.notes):
            complain(note, "note")
        return super().parse_args(ctx, translation.arguments)


def serve(
    model: options.ModelOrPreset,
    host: Annotated[str, Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[
        str | None, Option(envvar="EXPERTLY_API_KEY", help="Guards every route but /health.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients call it: one name or several. By default, MODEL.")
    ] = None,
    enable_refit: Annotated[
        bool, Option("--enable-refit", help="Let clients pause the engine and replace its weights.")
    ] = False,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    max_context: options.MaxContext = None,
    memory_fraction: options.MemoryFraction = 0.9,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Make each reply independent of the other requests.")
    ] = False,
    ranks: Annotated[int, Option(min=1, help="Spread the model over this many GPUs.")] = 1,
    attention_ranks: Annotated[
        int | None,
        Option(min=1, help="The ranks in each group that has its own requests and cache: all by default."),
    ] = None,
    random_weights: options.RandomWeights = False,
    max_sequences: Annotated[
        int | None, Option(help="The most that run at once: 1024 on a GPU, else 256.")
    ] = None,
    step_tokens: Annotated[
        int | None, Option(help="The most that a step reads: 8192 on a GPU, else 512.")
    ] = None,
    cache_tokens: Annotated[int | None, Option(help="The exact size of the KV cache.")] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="A larger body gets a 413.")] = Settings.max_body_bytes,
    max_n: Annotated[int, Option(min=1, max=MAX_CHOICES, help="A larger n gets a 400.")] = Settings.max_n,
    max_queue: Annotated[
        int, Option(min=1, help="Completions that may run or wait. More get a 429.")
    ] = Settings.max_queue,
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = Settings.drain_timeout,
    refit_timeout: Annotated[
        float, Option(min=0.001, help="Seconds without a bucket that abandon a refit.")
    ] = Settings.refit_timeout,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the Hub's model.")] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or its text, in place of the model's own.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, Option(help="The template's variables as JSON, unless a request sets them.", show_default=False)
    ] = "{}",
    allowed_origins: Annotated[
        list[str] | None, Option(help="The web pages that may call the server; * is any. By default, none.")
    ] = None,
    generation_config: Annotated[
        str | None, Option(help="Whose sampling defaults to use: auto for the model's, a folder's, or none.")
    ] = None,
    override_generation_config: Annotated[
        str, Option(help='Sampling defaults as JSON, such as {"temperature": 0.6}.', show_default=False)
    ] = "{}",
    logprobs_mode: Annotated[
        str | None, Option(help="Log-probabilities are raw (the default), tempered or processed.")
    ] = None,
    max_logprobs: Annotated[
        int, Option(min=-1, max=MAX_LOGPROBS, help="The most top log-probabilities; -1 is the highest cap.")
    ] = Settings.max_logprobs,
    prefix_caching: Annotated[bool, Option(help="Let requests reuse the KV of earlier ones.")] = True,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    kv_format: options.KvFormat = "bf16",
    # vLLM's and SGLang's own, which need more than another name.
    quantization: Annotated[str | None, Option(hidden=True)] = None,
    base_gpu_id: Annotated[int | None, Option(min=0, hidden=True)] = None,
    ep_size: Annotated[int | None, Option(min=1, hidden=True)] = None,
    enable_memory_saver: Annotated[bool | None, Option("--enable-memory-saver", hidden=True)] = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and SGLang's. It takes vLLM's and SGLang's flags too."""
    from expertly.server import app

    if base_gpu_id and device in ("auto", "cuda"):
        device = f"cuda:{base_gpu_id}"
    name, *aliases = served_model_name or [model]
    reported = {"base_gpu_id": base_gpu_id, "ep_size": ep_size, "enable_memory_saver": enable_memory_saver}
    variables = generation.json_object("--default-chat-template-kwargs", default_chat_template_kwargs)
    overrides = generation.parse_overrides(override_generation_config)
    preset = find_preset(model)
    with config_folder(preset) if preset else nullcontext(model) as source:
        configs = hub.resolve(source, weights=False, revision=revision)
        settings = Settings(
            name,
            host=host,
            port=port,
            api_key=api_key,
            enable_refit=enable_refit,
            max_body_bytes=max_body_bytes,
            max_n=max_n,
            max_queue=max_queue,
            drain_timeout=drain_timeout,
            refit_timeout=refit_timeout,
            aliases=aliases,
            template_defaults=variables,
            allowed_origins=[origin for text in allowed_origins or [] for origin in _origins(text)],
            logprobs_mode=logprobs_mode,
            max_logprobs=max_logprobs,
            sampling_defaults=_sampling_defaults(generation_config, configs) | overrides,
            reported={key: value for key, value in reported.items() if value is not None},
            prefix_caching=prefix_caching,
        )
        llm = LLM(
            source,
            device,
            quantize if quantize is not None else _format_for(quantization, configs),
            max_context,
            memory_fraction,
            batch_invariant,
            ranks,
            quantize_head=quantize_head,
            kv_format=kv_format,
            random_weights=random_weights or preset is not None,
            max_sequences=max_sequences,
            step_tokens=step_tokens,
            cache_tokens=cache_tokens,
            revision=revision,
            chat_template=chat_template,
            draft=draft,
            draft_tokens=draft_tokens,
            attention_ranks=attention_ranks,
        )

    def announce(url: str) -> None:
        if api_key is None and not url.startswith(("http://127.", "http://[::1]")):
            warnings.warn(f"anyone who reaches {url} can use it: consider --api-key", stacklevel=1)
        if llm.info.has_mtp_head and not draft:
            complain("the checkpoint has a multi-token-prediction head, which --draft mtp loads", "note")
        typer.echo(f"Serving {settings.model_name} on {llm.device} at {url}", err=True)

    app.serve(llm, settings, announce)


def _origins(text: str) -> list[str]:
    """One origin, or vLLM's JSON list of them."""
    if not text.lstrip().startswith("["):
        return [text]
    with suppress(ValueError):
        if all(isinstance(each, str) for each in json.loads(text)):
            return list(json.loads(text))
    raise Error(f"--allowed-origins is {text!r}, and must be origins or a JSON list of them")


def _sampling_defaults(choice: str | None, configs: Path) -> generation.Defaults:
    """SGLang says "model" and "openai", and vLLM's name for none is "vllm"."""
    if choice in ("auto", "model"):
        return generation.read_defaults(configs)
    if choice is None:
        with suppress(Error):  # values that are not used cannot stop the start
            if unused := generation.read_defaults(configs):
                values = ", ".join(f"{key} {value}" for key, value in unused.items())
                complain(f"the model's sampling defaults ({values}) need --generation-config auto", "note")
    elif choice not in ("none", "vllm", "openai"):
        if not Path(choice, generation.FILE).is_file():
            raise Error(
                f"--generation-config is {choice!r}: use auto, none, or a folder with {generation.FILE}"
            )
        return generation.read_defaults(Path(choice))
    return {}


def _format_for(quantization: str | None, configs: Path) -> str | None:
    """To vLLM and SGLang the flag names a quantised checkpoint's method, or else quantises a float one."""
    if quantization in (None, "None"):
        return None
    if _core.inspect(configs, None).bytes_by_format.keys() != {"bf16"}:
        complain("--quantization is not needed: the checkpoint says how it is quantised", "note")
        return None
    if quantization != "fp8":
        raise Error(
            f"--quantization is {quantization!r}, but the weights are floats: --quantize makes them "
            f"{options.FORMATS}"
        )
    return quantization
