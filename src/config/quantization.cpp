#include "config/quantization.h"

#include <algorithm>
#include <bit>
#include <map>

#include "checkpoint/file.h"
#include "checkpoint/names.h"
#include "core/check.h"
#include "formats/weights.h"

namespace expertly {
namespace {

constexpr const char* kModelOptFile = "hf_quant_config.json";

// What to do instead of each kind of checkpoint.
constexpr const char* kForEightBit = "Load the model's FP8 release, or its BF16 one with quantize=\"fp8\"";
constexpr const char* kForFourBit =
    "Load the model's NVFP4, MXFP4 or symmetric GPTQ release, or its BF16 one with quantize=\"int4\"";
constexpr const char* kForAny =
    "Load the model's FP8, NVFP4, MXFP4 or symmetric GPTQ release, or its BF16 one with quantize=\"fp8\" or "
    "\"int4\"";

[[noreturn]] void refuse(const Json& config, const Json::Key& key, std::string_view wanted,
                         const char* instead = kForFourBit) {
  config.reject(key, fmt::format("{}. {}", wanted, instead));
}

std::vector<ModulePattern> patterns(const Json& config, const Json::Key& key) {
  const std::vector<std::string> texts = config.texts(key);
  return {texts.begin(), texts.end()};
}

bool is_int4_group(int size) {
  return size >= Atom::kGroupCols && std::has_single_bit(static_cast<unsigned>(size));
}

void require_block_size(const Json& config, const Json::Key& key) {
  if (config.integers(key) != std::vector<int64_t>{kScaleBlock, kScaleBlock})
    refuse(config, key, "[128, 128]", kForEightBit);
}

Quantization read_fp8(const Json& config) {
  const std::string code = config.text("fmt", "e4m3");
  if (code != "e4m3" && code != "float8_e4m3fn") refuse(config, "fmt", "e4m3", kForEightBit);
  const std::vector<ModulePattern> excluded = patterns(config, {"modules_to_not_convert", "ignored_layers"});
  if (!config.has("weight_block_size")) return {Format::fp8_tensor, excluded, {}};
  require_block_size(config, "weight_block_size");
  return {config.text("scale_fmt", "") == "ue8m0" ? Format::fp8_ue8m0 : Format::fp8, excluded, {}};
}

Format read_algorithm(const Json& config) {
  static const std::map<std::string, Format> algorithms = {
      {"NVFP4", Format::nvfp4},          {"W4A16_NVFP4", Format::nvfp4},
      {"FP8", Format::fp8_tensor},       {"FP8_PER_CHANNEL_PER_TOKEN", Format::fp8_channel},
      {"FP8_PB_WO", Format::fp8},        {"fp8_pb_wo", Format::fp8},
      {"MIXED_PRECISION", Format::nvfp4}};
  const auto found = algorithms.find(config.text("quant_algo"));
  if (found == algorithms.end())
    refuse(config, "quant_algo", "NVFP4, FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO or MIXED_PRECISION",
           kForAny);
  return found->second;
}

Quantization read_modelopt(const Json& config) {
  Quantization quantization{read_algorithm(config), patterns(config, {"exclude_modules", "ignore"}), {}};
  const Json layers = config.object("quantized_layers");
  for (const std::string& module : layers.keys())
    quantization.named[canonical_module(module)] = read_algorithm(layers.object(module));
  return quantization;
}

Format read_scheme(const Json& weights) {
  if (!weights.flag("symmetric", true)) refuse(weights, "symmetric", "true: zero points are not supported");
  if (const std::string order = weights.show("actorder");
      order == "true" || order == "\"group\"" || order == "\"dynamic\"")
    refuse(weights, "actorder", "absent, weight or static: columns must keep their order");
  const int bits = weights.count("num_bits");
  const bool floats = weights.text("type", "int") == "float";
  const std::string strategy = weights.text("strategy", weights.has("group_size") ? "group" : "tensor");
  if (bits == 8 && floats) {
    if (strategy == "tensor") return Format::fp8_tensor;
    if (strategy == "channel") return Format::fp8_channel;
    if (strategy != "block") refuse(weights, "strategy", "tensor, channel or block", kForEightBit);
    require_block_size(weights, "block_structure");
    return Format::fp8;
  }
  if (bits != 4)
    refuse(weights, "num_bits", floats ? "4 or 8" : "4 for integer weights",
           bits == 8 ? kForEightBit : kForAny);
  if (!floats && strategy == "channel") return Format::int4;
  const int group = weights.count("group_size");
  if (floats && group == 16) return Format::nvfp4;
  if (floats ? group != 32 : !is_int4_group(group))
    refuse(weights, "group_size", floats ? "16 or 32" : "a power of two, 32 or more");
  return floats ? Format::mxfp4 : Format::int4;
}

// A rotation of weights is already in the files. One of activations would have to run.
void require_fused_rotations(const Json& config) {
  const Json transforms = config.object("transform_config"), groups = transforms.object("config_groups");
  const auto is_fused = [](const Json& use) { return use.text("location", "").starts_with("weight_"); };
  const auto all_are_fused = [&](const std::string& name) {
    const std::vector<Json> uses = groups.object(name).objects("apply");
    return !uses.empty() && std::ranges::all_of(uses, is_fused);
  };
  const bool understood = transforms.keys().empty() || transforms.has("config_groups");
  if (!understood || !std::ranges::all_of(groups.keys(), all_are_fused))
    refuse(config, "transform_config", "rotations of weights alone: those of activations are not supported",
           kForAny);
}

Quantization read_compressed_tensors(const Json& config) {
  require_fused_rotations(config);
  Quantization quantization{Format::bf16, patterns(config, "ignore"), {}};
  const Json groups = config.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Json group = groups.object(name);
    if (!group.has("weights")) continue;
    quantization.format = read_scheme(group.object("weights"));
    for (const std::string& target : group.texts("targets"))
      quantization.targets.emplace_back(target == "Linear" ? "*" : target);
  }
  return quantization;
}

Quantization read_gptq(const Json& config) {
  if (const int bits = config.count("bits"); bits != 4)
    refuse(config, "bits", "4", bits == 8 ? kForEightBit : kForFourBit);
  if (!config.flag("sym", true)) refuse(config, "sym", "true: zero points are not supported");
  // With one group, or with groups fixed beforehand, the order of quantising leaves no trace in the files.
  const bool one_group = config.number("group_size", -1) == -1;
  if (config.flag("desc_act", false) && !one_group && !config.flag("static_groups", false))
    refuse(config, "desc_act", "false: activation order is not supported");
  if (!one_group && !is_int4_group(config.count("group_size")))
    refuse(config, "group_size", "-1, or a power of two from 32");
  for (const char* key : {"checkpoint_format", "packing_format"}) {
    const std::string packing = config.text(key, "gptq");
    if (!packing.ends_with("gptq") && packing != "gptq_v2") refuse(config, key, "gptq or gptq_v2");
  }
  Quantization quantization{Format::int4, patterns(config, "modules_to_not_convert"), {}};
  for (const std::string& rule : config.object("dynamic").keys()) {
    if (rule.starts_with("-:")) quantization.excluded.emplace_back("re:" + rule.substr(2));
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
  const std::string method = section.text("quant_method", section.has("quant_algo") ? "modelopt" : "");
  if (method.empty() && config.has("quantization"))
    refuse(config, "quantization", "absent: MLX's quantisation is not supported", kForAny);
  if (section.keys().empty()) return {};
  if (method == "fp8") return read_fp8(section);
  if (method == "mxfp4") return {Format::mxfp4, patterns(section, "modules_to_not_convert"), {}};
  if (method == "modelopt") return read_modelopt(section);
  if (method == "compressed-tensors") return read_compressed_tensors(section);
  if (method == "gptq" || method == "auto-round") return read_gptq(section);
  refuse(section, "quant_method",
         "a supported quantisation: fp8, mxfp4, modelopt, compressed-tensors, gptq or auto-round",
         method == "awq" ? kForFourBit : kForAny);
}

Format Quantization::format_of(const std::string& module, bool precise) const {
  if (!named.empty()) {
    // One name may stand for all the modules below it, as for a layer's experts.
    const std::string name = canonical_module(module);
    for (size_t end = name.size(); end != std::string::npos && end > 0; end = name.rfind('.', end - 1)) {
      if (const auto found = named.find(name.substr(0, end)); found != named.end()) return found->second;
    }
    return Format::bf16;
  }
  const auto matches = [&](const ModulePattern& pattern) { return pattern.matches(module); };
  const bool covered = is_quantized(format) && !precise && std::ranges::none_of(excluded, matches) &&
                       (targets.empty() || std::ranges::any_of(targets, matches));
  return covered ? format : Format::bf16;
}

}  // namespace expertly
