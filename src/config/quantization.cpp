#include "config/quantization.h"

#include <algorithm>
#include <bit>
#include <map>

#include "checkpoint/file.h"
#include "config/patterns.h"
#include "core/check.h"
#include "formats/weights.h"

namespace expertly {
namespace {

constexpr const char* kModelOptFile = "hf_quant_config.json";

void require_block_size(const Json& config, const Json::Key& key) {
  if (config.integers(key) != std::vector<int64_t>{kScaleBlock, kScaleBlock})
    config.reject(key, "[128, 128]");
}

Quantization read_fp8(const Json& config) {
  const std::string code = config.text("fmt", "e4m3");
  if (code != "e4m3" && code != "float8_e4m3fn") config.reject("fmt", "e4m3");
  const std::vector<std::string> excluded = config.texts({"modules_to_not_convert", "ignored_layers"});
  if (!config.has("weight_block_size")) return {Format::fp8_tensor, excluded, {}};
  require_block_size(config, "weight_block_size");
  return {config.text("scale_fmt", "") == "ue8m0" ? Format::fp8_ue8m0 : Format::fp8, excluded, {}};
}

Quantization read_modelopt(const Json& config) {
  static const std::map<std::string, Format> algorithms = {
      {"NVFP4", Format::nvfp4},          {"W4A16_NVFP4", Format::nvfp4},
      {"FP8", Format::fp8_tensor},       {"FP8_PER_CHANNEL_PER_TOKEN", Format::fp8_channel},
      {"FP8_PB_WO", Format::fp8},        {"fp8_pb_wo", Format::fp8},
      {"MIXED_PRECISION", Format::nvfp4}};
  const auto found = algorithms.find(config.text("quant_algo"));
  if (found == algorithms.end())
    config.reject("quant_algo", "NVFP4, FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO or MIXED_PRECISION");
  return {found->second, config.texts({"exclude_modules", "ignore"}), {}};
}

Format read_scheme(const Json& weights) {
  if (!weights.flag("symmetric", true)) weights.reject("symmetric", "true: zero points are not supported");
  const int bits = weights.count("num_bits");
  const bool floats = weights.text("type", "int") == "float";
  const std::string strategy = weights.text("strategy", weights.has("group_size") ? "group" : "tensor");
  if (bits == 8 && floats) {
    if (strategy == "tensor") return Format::fp8_tensor;
    if (strategy == "channel") return Format::fp8_channel;
    if (strategy != "block") weights.reject("strategy", "tensor, channel or block");
    require_block_size(weights, "block_structure");
    return Format::fp8;
  }
  if (bits != 4) weights.reject("num_bits", floats ? "4 or 8" : "4 for integer weights");
  if (!floats && strategy == "channel") return Format::int4;
  const int group = weights.count("group_size");
  if (floats && group == 16) return Format::nvfp4;
  if (floats ? group != 32 : group < 32 || !std::has_single_bit(static_cast<unsigned>(group)))
    weights.reject("group_size", floats ? "16 or 32" : "a power of two, 32 or more");
  return floats ? Format::mxfp4 : Format::int4;
}

Quantization read_compressed_tensors(const Json& config) {
  if (!config.object("transform_config").keys().empty())
    config.reject("transform_config", "empty: rotations are not supported");
  Quantization quantization{Format::bf16, config.texts("ignore"), {}};
  const Json groups = config.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Json group = groups.object(name);
    if (!group.has("weights")) continue;
    quantization.format = read_scheme(group.object("weights"));
    for (const std::string& target : group.texts("targets"))
      quantization.targets.push_back(target == "Linear" ? "*" : target);
  }
  return quantization;
}

}  // namespace

Quantization Quantization::read(const Json& config, const std::filesystem::path& folder) {
  const Json section = (config.has("quantization_config") ? config : config.object("text_config"))
                           .object("quantization_config");
  if (is_listed(folder / kModelOptFile) && section.text("quant_method", "modelopt") == "modelopt") {
    const Json file = Json::read(folder / kModelOptFile);
    return read_modelopt(file.has("quantization") ? file.object("quantization") : file);
  }
  if (section.keys().empty()) {
    if (config.has("quantization"))
      config.reject("quantization", "absent: MLX's quantisation is not supported");
    return {};
  }
  const std::string method = section.text("quant_method", section.has("quant_algo") ? "modelopt" : "");
  if (method == "fp8") return read_fp8(section);
  if (method == "mxfp4") return {Format::mxfp4, section.texts("modules_to_not_convert"), {}};
  if (method == "modelopt") return read_modelopt(section);
  if (method == "compressed-tensors") return read_compressed_tensors(section);
  section.reject("quant_method", "a supported quantisation: fp8, mxfp4, modelopt or compressed-tensors");
}

bool Quantization::covers(const std::string& module) const {
  const auto named = [&](const std::string& pattern) { return matches_module(pattern, module); };
  return is_quantized(format) && std::ranges::none_of(excluded, named) &&
         (targets.empty() || std::ranges::any_of(targets, named));
}

}  // namespace expertly
