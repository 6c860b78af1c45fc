// Tensor names. Families, and one family's files and live models, spell the same thing differently.
#pragma once

#include <cstdint>
#include <string>

namespace expertly {

// What a tensor holds for its module.
enum class Role : uint8_t {
  weight,
  scale,
  global_scale,          // multiplies
  inverse_global_scale,  // divides
  bias,
  unused,  // scales of activations and of the KV cache, and shape notes
};

struct TensorName {
  std::string module;  // in canonical spelling
  Role role;
};

// DeepSeek's spelling: model.layers.N.mlp.{gate, experts.E.gate_proj, experts.gate_up_proj, shared_experts}.
std::string canonical_module(std::string_view module);

TensorName parse_name(std::string_view name);

}  // namespace expertly
