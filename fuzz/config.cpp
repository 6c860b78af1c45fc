// The input is config.json, and any other config file whose keys it mentions.
#include <cmath>

#include "expertly/llm.h"
#include "harness.h"
#include "moe/block.h"

namespace expertly::fuzz {
namespace {

void promise_finite(float scale) { promise(std::isfinite(scale), "every scale is finite"); }

template <class Spec>
void check_scales(const Spec& spec) {
  if constexpr (requires { spec.eps; }) promise_finite(spec.eps);
  if constexpr (requires { spec.scale; }) promise_finite(spec.scale);
  if constexpr (requires { spec.rope; }) promise_finite(spec.rope.amplitude);
}

}  // namespace

void run(std::string_view input) {
  const Folder folder;
  folder.write("config.json", input);
  if (mentions(input, "do_sample")) folder.write("generation_config.json", input);
  if (mentions(input, "producer")) folder.write("hf_quant_config.json", input);

  const ModelSpec blocks = read_model_spec(folder.path, Scope::moe_blocks);
  if (blocks.layers.size() * (blocks.moe.num_experts + 1) > 256) return;  // valid, but slow
  if (blocks.moe.num_experts > 0) {
    const FormatChooser formats(blocks.quantization, std::nullopt);
    Layout layout(formats, cpu_backend());
    const MoeBlock block(layout, "model.layers.0.mlp.", blocks.moe, blocks.names);
  }

  const ModelSpec spec = read_model_spec(folder.path, Scope::whole_model);
  promise_finite(spec.embedding_scale);
  promise_finite(spec.logit_scale);
  promise_finite(spec.logit_cap);
  for (const LayerSpec& layer : spec.layers) {
    std::visit([](const auto& mixer) { check_scales(mixer); }, layer.mixer);
    std::visit([](const auto& residual) { check_scales(residual); }, layer.residual);
  }
  const ModelInfo info = inspect(folder.path, input.size() % 4 ? std::nullopt : std::optional(Format::fp8));
  promise(info.weight_bytes / 2 / info.vocab_size >= size_t{1} * info.hidden_size, "sizes do not wrap");
}

}  // namespace expertly::fuzz
