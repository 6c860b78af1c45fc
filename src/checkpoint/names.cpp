#include "checkpoint/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace expertly {
namespace {

using Spelling = std::pair<std::string_view, std::string_view>;

// Applied in order, to a name with a dot at each end, so that only whole components match.
constexpr Spelling kPrefixes[] = {
    {".language_model.", "."}, {".model.language_model.", ".model."}, {".layers.", ".model.layers."}};
constexpr Spelling kComponents[] = {
    {".block_sparse_moe.", ".mlp."},
    {".feed_forward.", ".mlp."},
    {".ffn.", ".mlp."},
    {".w1.", ".gate_proj."},
    {".w3.", ".up_proj."},
    {".w2.", ".down_proj."},
    {".router.layer.", ".gate."},
    {".router.", ".gate."},
    {".shared_expert.", ".shared_experts."},
    {".input_linear.", ".experts.gate_up_proj."},
    {".output_linear.", ".experts.down_proj."},
    {".gate.e_score_correction_bias.", ".e_score_correction_bias."},
    {".experts.e_score_correction_bias.", ".e_score_correction_bias."},
};

// The first match wins. Fused tensors are parameters, not modules, so their suffixes have no dot.
constexpr std::pair<std::string_view, Role> kSuffixes[] = {
    {".weight", Role::weight},
    {".weight_packed", Role::weight},
    {".weight_scale_inv", Role::scale},
    {".weight_scale", Role::scale},
    {".scale", Role::scale},
    {".weight_scale_2", Role::global_scale},
    {".weight_global_scale", Role::inverse_global_scale},
    {".bias", Role::bias},
    {".input_scale", Role::unused},
    {".input_global_scale", Role::unused},
    {".activation_scale", Role::unused},
    {".weight_shape", Role::unused},
    {".k_scale", Role::unused},
    {".v_scale", Role::unused},
    {".inv_freq", Role::unused},
};
constexpr std::pair<std::string_view, Role> kFusedSuffixes[] = {
    {"_blocks", Role::weight},
    {"_scales", Role::scale},
    {"_scale_inv", Role::scale},
    {"_weight_scale", Role::scale},
    {"_weight_scale_2", Role::global_scale},
    {"_bias", Role::bias},
    {"_input_scale", Role::unused},
};

}  // namespace

std::string canonical_module(std::string_view module) {
  std::string name = fmt::format(".{}.", module);
  for (const auto& [from, to] : kPrefixes) {
    if (name.starts_with(from)) name.replace(0, from.size(), to);
  }
  for (const auto& [from, to] : kComponents) {
    if (const size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
  }
  return name.substr(1, std::max<size_t>(name.size(), 2) - 2);
}

TensorName parse_name(std::string_view name) {
  for (const auto& [suffix, role] : kSuffixes) {
    if (name.ends_with(suffix)) return {canonical_module(name.substr(0, name.size() - suffix.size())), role};
  }
  for (const auto& [suffix, role] : kFusedSuffixes) {
    const std::string_view stem = name.substr(0, name.size() - std::min(name.size(), suffix.size()));
    if (name.ends_with(suffix) && stem.ends_with("_proj")) return {canonical_module(stem), role};
  }
  return {canonical_module(name), Role::weight};
}

}  // namespace expertly
