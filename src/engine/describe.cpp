#include "engine/describe.h"

#include <algorithm>

#include "checkpoint/safetensors.h"
#include "core/check.h"
#include "engine/cache_layout.h"
#include "engine/capacity.h"
#include "engine/draft_options.h"
#include "weights/coverage.h"
#include "weights/tie.h"
#include "weights/warnings.h"

namespace expertly {
namespace {

// Each kind once, in the order of the layers.
std::string describe_mixers(const Decoder& decoder) {
  std::vector<std::string> kinds;
  for (const Layer& layer : decoder.layers()) {
    if (!layer.mixer()) continue;
    if (const std::string kind = layer.mixer()->describe(); std::ranges::count(kinds, kind) == 0)
      kinds.push_back(kind);
  }
  return fmt::format("{}", fmt::join(kinds, "; "));
}

size_t bytes_of(const Weights& w) {
  return w.bytes_of_rows(w.rows) + w.scales_of_rows(w.rows) * sizeof(float);
}

std::string why_not_on_gpu(const ModelSpec& spec, const FormatChooser& formats) {
  try {
    Layout layout(formats, hopper_backend());
    const Decoder decoder(layout, spec);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

ModelInfo describe(const Layout& layout, const Decoder& decoder, std::span<const Incoming> tensors) {
  const ModelSpec& spec = decoder.spec();
  ModelInfo info{.family = spec.family,
                 .layers = static_cast<int>(spec.layers.size()),
                 .moe_layers = decoder.experts_per_token() / spec.moe.routing.top_k,
                 .hidden_size = spec.hidden_size,
                 .vocab_size = spec.vocab_size,
                 .max_positions = spec.max_positions,
                 .attention = describe_mixers(decoder),
                 .end_tokens = spec.end_tokens,
                 .weight_bytes = layout.weight_bytes() + layout.draft_bytes(),
                 .has_weights = !tensors.empty(),
                 .has_mtp_head = find_mtp(spec, tensors).has_value(),
                 .host_bytes = layout.host_bytes()};
  // Beside pooled entries, windows are a few pages that would dwarf what a token adds.
  const bool pools =
      std::ranges::any_of(decoder.caches(), [](const auto& cache) { return cache.tokens_per_entry > 1; });
  for (const CacheSpec& cache : decoder.caches()) {
    if (cache.keep == CacheSpec::Keep::state) {
      info.state_bytes += cache.page_bytes();
    } else if (cache.keep == CacheSpec::Keep::window && pools) {
      info.state_bytes +=
          cache.page_bytes() * CacheLayout::pages_needed({cache.window, 0}, spec.max_positions, 0);
    } else {
      info.kv_bytes_per_token += cache.page_bytes() / kPageTokens;
      info.kv_bytes_by_window[cache.window] += cache.page_bytes() / kPageTokens;
    }
  }
  if (info.moe_layers > 0) info.moe = spec.moe;
  for (int layer = 0; layer < info.layers; ++layer) {
    if (spec.layers[layer].has_experts) info.moe_layer_ids.push_back(layer);
  }
  for (const Slot& slot : layout.table().slots()) {
    const Weights& w = slot.weights;
    if (slot.is_vector() || w.format == Format::bf16_pair) continue;
    const size_t bytes = bytes_of(w);
    info.bytes_by_format[std::string(name_of(w.format))] += bytes;
    if (slot.drafts) continue;
    if (slot.module.find(".experts.") != std::string::npos) {
      info.routed_bytes += bytes;
    } else if (!slot.module.ends_with("embed_tokens")) {
      info.active_bytes += bytes;
    }
  }
  if (const Weights& head = decoder.output_head(); spec.tied_embeddings) {
    info.active_bytes += bytes_of(head);
    if (is_quantized(head.format)) info.bytes_by_format[std::string(name_of(head.format))] += bytes_of(head);
  }
  if (info.moe) info.active_bytes += info.routed_bytes / spec.moe.num_experts * spec.moe.routing.top_k;
  if (info.has_weights && info.moe) info.warnings = router_warnings(spec, layout.table(), tensors);
  return info;
}

std::vector<std::pair<std::string, Shape>> needed_tensors(const std::filesystem::path& folder_or_config) {
  const ModelSpec spec = read_model_spec(folder_or_config, Scope::whole_model);
  const FormatChooser formats({}, std::nullopt, {});
  Layout layout(formats, cpu_backend());
  const Decoder decoder(layout, spec);
  std::vector<std::pair<std::string, Shape>> tensors;
  for (const Slot& slot : layout.table().slots()) {
    const Weights& w = slot.weights;
    if (slot.id_limit > 0 || (slot.cut && slot.cut->first_col > 0)) continue;
    const bool is_list = slot.is_vector() && slot.kind != Slot::Kind::table && min(w.rows, w.cols) == 1;
    tensors.emplace_back(slot.tensor_name(kCodes), slot.kind == Slot::Kind::taps ? Shape{w.rows, 1, w.cols}
                                                   : is_list
                                                       ? Shape{max(w.rows, w.cols)}
                                                       : Shape{w.rows, slot.cut ? slot.cut->cols : w.cols});
    if (slot.pieces() & kBias) tensors.emplace_back(slot.tensor_name(kBias), Shape{w.rows});
  }
  return tensors;
}

ModelSpec spec_to_load(const std::filesystem::path& folder_or_config, const LlmOptions& options) {
  ModelSpec spec = read_model_spec(folder_or_config, Scope::whole_model);
  spec.moe.fp8_activations = options.fp8_activations;
  EX_CHECK(options.kv_format == Format::bf16 || options.kv_format == Format::fp8,
           "kv_format must be bf16 or fp8, not {}", name_of(options.kv_format));
  if (options.kv_format == Format::fp8) spec.kv_dtype = DType::u8;
  return spec;
}

void check_options(const std::filesystem::path& config, const LlmOptions& options) {
  ModelSpec spec = spec_to_load(config, options);
  spec.prediction_layers = 1;  // the files may have a head that the config does not announce
  spec.moe.fp8_activations &=
      options.device == "cpu";  // the CPU's backend stands in for a GPU's, which has it
  std::vector<Incoming> tensors;
  LlmOptions without_files = options;
  without_files.random_weights = true;
  const DraftSpec draft = draft_to_load(spec, tensors, without_files);
  const FormatChooser formats(spec.quantization, options.quantize, tensors, options.quantize_head);
  Layout layout(formats, cpu_backend());
  wanted_limits(Decoder(layout, spec, draft), Device{}, options);
}

ModelInfo inspect(const std::filesystem::path& folder_or_config, std::optional<Format> quantize,
                  std::optional<Format> quantize_head) {
  ModelSpec spec = read_model_spec(folder_or_config, Scope::whole_model);
  const std::vector<Incoming> tensors =
      has_checkpoint(folder_or_config) ? read_weights(folder_or_config, spec) : std::vector<Incoming>();
  const FormatChooser formats(spec.quantization, quantize, tensors, quantize_head);
  Layout layout(formats, cpu_backend());
  const Decoder decoder(layout, spec);
  if (!tensors.empty()) require_whole(layout.table(), tensors);
  ModelInfo info = describe(layout, decoder, tensors);
  info.why_not_on_gpu = why_not_on_gpu(spec, formats);
  return info;
}

}  // namespace expertly
