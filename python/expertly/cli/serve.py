"""`serve`."""

import warnings
from contextlib import nullcontext
from typing import Annotated

import typer
from typer import Option

from expertly import LLM
from expertly.bench.presets import config_folder, find_preset
from expertly.cli import options
from expertly.sampling import MAX_CHOICES
from expertly.server.settings import Settings


def serve(
    model: options.ModelOrPreset,
    host: Annotated[str, Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[
        str | None, Option(envvar="EXPERTLY_API_KEY", help="Guards every route but /health.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="What clients call it; by default, MODEL.")] = None,
    enable_refit: Annotated[
        bool, Option("--enable-refit", help="Let clients pause the engine and replace its weights.")
    ] = False,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    max_context: options.MaxContext = None,
    memory_fraction: options.MemoryFraction = 0.9,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Make each reply independent of the other requests.")
    ] = False,
    ranks: Annotated[int, Option(min=1, help="Spread the model over this many GPUs, with Ray.")] = 1,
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
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and SGLang's."""
    from expertly.server import app

    settings = Settings(
        served_model_name or model,
        host=host,
        port=port,
        api_key=api_key,
        enable_refit=enable_refit,
        max_body_bytes=max_body_bytes,
        max_n=max_n,
        max_queue=max_queue,
        drain_timeout=drain_timeout,
        refit_timeout=refit_timeout,
    )
    preset = find_preset(model)
    with config_folder(preset) if preset else nullcontext(model) as source:
        llm = LLM(
            source,
            device,
            quantize,
            max_context,
            memory_fraction,
            batch_invariant,
            ranks,
            random_weights=random_weights or preset is not None,
            max_sequences=max_sequences,
            step_tokens=step_tokens,
            cache_tokens=cache_tokens,
        )

    def announce(url: str) -> None:
        if api_key is None and not url.startswith(("http://127.", "http://[::1]")):
            warnings.warn(f"anyone who reaches {url} can use it: consider --api-key", stacklevel=1)
        typer.echo(f"Serving {settings.model_name} on {llm.device} at {url}", err=True)

    app.serve(llm, settings, announce)
