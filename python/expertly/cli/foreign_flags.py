"""What each of vLLM's and SGLang's flags means here. docs/cli.md has the same in brief."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Needless:
    """A flag that changes no answer here, or changes none with the values that `harmless` matches."""

    reason: str
    takes_value: bool = True
    harmless: str = ".*"
    nearest: str = ""  # for its other values
    reported: bool = False  # trainers read it back from /server_info, so `serve` gets it too


ALIASES = {
    "--max-model-len": "--max-context",
    "--context-length": "--max-context",
    "--gpu-memory-utilization": "--memory-fraction",
    "--mem-fraction-static": "--memory-fraction",
    "--max-num-seqs": "--max-sequences",
    "--max-running-requests": "--max-sequences",
    "--max-num-batched-tokens": "--step-tokens",
    "--chunked-prefill-size": "--step-tokens",
    "--max-total-tokens": "--cache-tokens",
    "--max-queued-requests": "--max-queue",
    "--shutdown-timeout": "--drain-timeout",
    "--enable-deterministic-inference": "--batch-invariant",
    "--enable-prefix-caching": "--prefix-caching",
    "--no-enable-prefix-caching": "--no-prefix-caching",
    "--disable-radix-cache": "--no-prefix-caching",
    "--sampling-defaults": "--generation-config",
    "--preferred-sampling-params": "--override-generation-config",
    "--speculative-draft-model": "--speculative-draft-model-path",
    "--speculative-algo": "--speculative-algorithm",
    "-q": "--quantization",
    "--model-path": "--model",
    "-tp": "--tensor-parallel-size",
    "--tensor-parallel": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "--dp": "--data-parallel-size",
    "--dp-size": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "--pp-size": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "--ep": "--ep-size",
    "--expert-parallel-size": "--ep-size",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-sc": "--speculative-config",
}

_FROM_TEMPLATE = "tool calls and reasoning are parsed as the chat template writes them"
_KERNELS = "Expertly chooses its own kernels and graphs, and compiles nothing"
_SCHEDULER = "the scheduler always reads prompts in chunks, and overlaps its work with the device's"
_EXPERTS = "experts are always spread over the ranks"
_STATE = "recurrent states are float32"
_TEXT_ONLY = "only text is run"
_LOGS = "requests are not logged, and /metrics is always there"
_RANKS = "the ranks are child processes, or on a cluster Ray places them"

_ONE_COMMAND = "run one command with --ranks N; for several machines, set RAY_ADDRESS to their Ray cluster"
OUR_DRAFTS = "--draft takes mtp, lookup, or an EAGLE-3 or DFlash draft; leaving it out changes no answer"
_EDIT_CONFIG = "make the change in config.json, in a local copy of the checkpoint"


def _each(flags: str, needless: Needless) -> dict[str, Needless]:
    return dict.fromkeys(flags.split(), needless)


def _switches(flags: str, reason: str) -> dict[str, Needless]:
    return _each(flags, Needless(reason, takes_value=False))


NEEDLESS = {
    **_switches("--trust-remote-code", "no checkpoint's code is ever run"),
    **_switches("--enable-auto-tool-choice --enable-reasoning", _FROM_TEMPLATE),
    **_each("--tool-call-parser --reasoning-parser", Needless(_FROM_TEMPLATE)),
    **_each(
        "--tool-parser-plugin --tool-call-parser-plugin --reasoning-parser-plugin",
        Needless(f"its file is not read, and {_FROM_TEMPLATE}"),
    ),
    **_switches("--enable-expert-parallel --enable-ep-moe --enable-ep-weight-filter", _EXPERTS),
    "--ep-size": Needless(_EXPERTS, reported=True),
    **_switches(
        "--enforce-eager --disable-cuda-graph --enable-torch-compile --enable-flashinfer-autotune "
        "--disable-custom-all-reduce --enable-flashinfer-allreduce-fusion --disable-shared-experts-fusion "
        "--disable-cascade-attn --enable-symm-mem --enable-p2p-check --skip-server-warmup",
        _KERNELS,
    ),
    **_each(
        "--compilation-config --optimization-level --max-cudagraph-capture-size --cuda-graph-sizes "
        "--cuda-graph-max-bs --max-seq-len-to-capture --attention-backend --attention-config --moe-backend "
        "--linear-backend --kernel-config --all2all-backend --moe-runner-backend --moe-a2a-backend "
        "--prefill-attention-backend --decode-attention-backend --sampling-backend --performance-mode",
        Needless(_KERNELS),
    ),
    **_each("--grammar-backend --guided-decoding-backend", Needless("llguidance enforces every constraint")),
    **_switches("--enable-chunked-prefill --async-scheduling --enable-mixed-chunk", _SCHEDULER),
    **_each("--max-prefill-tokens --num-scheduler-steps --schedule-conservativeness", Needless(_SCHEDULER)),
    **_each("--block-size --page-size", Needless("the cache's pages have one size")),
    **_switches("--disable-hybrid-kv-cache-manager", "each kind of layer has its own cache"),
    **_each("--mamba-backend --mamba-ssu-algorithm", Needless(_KERNELS)),
    "--mamba-cache-mode": Needless("the prefix cache always keeps snapshots of recurrent states"),
    "--mamba-ssm-cache-dtype": Needless(_STATE, harmless="auto|float32", nearest=f"leave it out: {_STATE}"),
    "--swap-space": Needless("a preempted request is recomputed, never swapped"),
    "--stream-interval": Needless("tokens are sent as soon as the client can take them"),
    **_each("--api-server-count --tokenizer-worker-num", Needless("one process serves all the streams")),
    **_switches("--language-model-only", _TEXT_ONLY),
    **_each(
        "--mm-encoder-tp-mode --limit-mm-per-prompt --mm-processor-cache-gb --mm-processor-cache-type",
        Needless(_TEXT_ONLY),
    ),
    **_switches(
        "--disable-log-requests --disable-log-stats --disable-uvicorn-access-log --enable-metrics", _LOGS
    ),
    **_each("--uvicorn-log-level --log-level --log-level-http --decode-log-interval", Needless(_LOGS)),
    **_switches("--enable-prompt-tokens-details --enable-cache-report", "usage always counts cached tokens"),
    **_switches("--enable-return-routed-experts", "any request may ask for its experts"),
    **_switches("--enable-sleep-mode", "--enable-refit gives the routes that sleep and wake"),
    "--enable-memory-saver": Needless(
        "--enable-refit gives the routes that sleep and wake", False, reported=True
    ),
    **_each("--seed --random-seed", Needless("a reply repeats when its request has a seed")),
    **_each("--distributed-executor-backend --data-parallel-backend --dist-timeout", Needless(_RANKS)),
    "--nnodes": Needless(_RANKS, harmless="1", nearest=_ONE_COMMAND),
    "--node-rank": Needless(_RANKS, harmless="0", nearest=_ONE_COMMAND),
    **_each(
        "--pipeline-parallel-size --decode-context-parallel-size",
        Needless("it is the default", harmless="1", nearest="--ranks N splits every layer over N GPUs"),
    ),
    "--dtype": Needless(
        "activations are always BF16",
        harmless="auto|bfloat16|bf16",
        nearest="leave it out for BF16, which float16 and float32 checkpoints are converted to",
    ),
    "--calculate-kv-scales": Needless("each entry of an FP8 cache has its own scales", takes_value=False),
    **_each(
        "--tokenizer-mode --config-format --chat-template-content-format",
        Needless(
            "the checkpoint's Hugging Face files are read",
            harmless="auto|hf|slow|string",
            nearest="leave it out, and use a release with config.json and tokenizer.json",
        ),
    ),
    "--load-format": Needless(
        "safetensors files are read in parallel",
        harmless="auto|hf|safetensors|fastsafetensors|runai_streamer|instanttensor",
        nearest="only safetensors are read, or nothing with --random-weights",
    ),
    **_each(
        "--safetensors-load-strategy --model-loader-extra-config", Needless("files are read in parallel")
    ),
    **_each(
        "--task --runner",
        Needless("it is the default", harmless="auto|generate", nearest="Expertly only generates text"),
    ),
}

# Each flag, or each beginning of flags, with the nearest thing that there is.
_LACKING = {
    "--speculative- --num-speculative-tokens": OUR_DRAFTS,
    "--data-parallel- --headless --master-addr --master-port --dist-init-addr": _ONE_COMMAND,
    "--hf-overrides --json-model-override-args --rope-scaling --rope-theta": _EDIT_CONFIG,
    "--kv-transfer-config --disaggregation-": "one server prefills and decodes; --ranks N spreads it",
    "--kv-offloading- --enable-hierarchical-cache --hicache-": "the prefix cache stays on the device",
    "--kv-cache-memory --num-gpu-blocks-override": "--cache-tokens sets the cache's size",
    "--kv-cache-dtype-": "leave it out: --kv-cache-dtype holds for every layer",
    "--cpu-offload-gb": "--quantize shrinks the weights, and --device cpu keeps them all on the host",
    "--enable-lora --lora- --max-lora": "merge the adapter into the checkpoint, or refit with merged weights",
    "--enable-eplb --eplb-config": "experts stay on their ranks; `expertly experts` shows their load",
    "--tool-server": "the client runs the tools, and sends their results",
    "--enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds": f"leave it out: {_STATE}",
    "--tokenizer --skip-tokenizer-init": "put the tokenizer in MODEL's folder, or send token ids",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--ssl- --uds --root-path": "put a reverse proxy in front of --host and --port",
    "--logits-processors": "requests may use logit_bias, allowed_token_ids, bad_words and structured_outputs",
    "--scheduling-policy --schedule-policy": "requests run in the order of their arrival",
    "--enable-log-requests --log-requests": "/metrics counts requests, which are never logged",
    "--allowed-local-media-path --media-io-kwargs --mm-processor-kwargs": f"leave it out: {_TEXT_ONLY}",
}
LACKING = {start: nearest for starts, nearest in _LACKING.items() for start in starts.split()}
