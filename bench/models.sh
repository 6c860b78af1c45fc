#!/usr/bin/env bash
# The whole-model figures of docs/performance.md. It needs a GPU with 80 GB, and a few minutes.
set -euo pipefail

model() {
  echo "expertly bench model $*"
  ${EXPERTLY:-expertly} bench model "$@"
}
alone=(--batch 1 --prompt-tokens 1024 --output-tokens 256)
rollouts=(--batch 256 --prompt-tokens 256 --output-tokens 1024 --temperature 1 --top-p 0.95 --logprobs --repeats 1)
prompt=(--batch 1 --prompt-tokens 8192 --output-tokens 1)

model qwen3-30b-a3b "${alone[@]}"
model deepseek-v2-lite --quantize nvfp4 "${alone[@]}"
model gpt-oss-20b "${alone[@]}"
for invariance in "" --batch-invariant; do
  for preset in "qwen3-30b-a3b --quantize fp8" deepseek-v2-lite; do
    read -ra chosen <<< "$preset $invariance"
    model "${chosen[@]}" "${alone[@]}"
    model "${chosen[@]}" "${prompt[@]}"
    model "${chosen[@]}" "${rollouts[@]}"
  done
done
model gpt-oss-20b --batch 512 --prompt-tokens 1000 --output-tokens 1000 --repeats 1
