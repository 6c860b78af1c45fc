// A family is a row of data: its readers, its spellings, and what transformers assumes for absent keys.
#pragma once

#include "config/model_spec.h"

namespace expertly {

struct Family {
  // For the keys that no tensor's shape would give away.
  struct Defaults {
    double eps = 1e-6;
    const char* activation = "silu";
    double rope_theta = 1e4;
    double rotary_share = 1;
    bool norm_topk_prob = false;
    const char* topk_method = "noaux_tc";
    const char* scoring = nullptr;  // by default it follows from the method
    double routed_scale = 1;
    int groups = 1, top_groups = Json::kMaxCount;
    bool tied = false;  // the embedding is the output head
  };

  // What holds whatever the config says.
  struct Fixed {
    bool normalizes_top_k = false;
    bool has_no_groups = false;
    bool transposed_by_transformers_4 = false;  // which saved its fused experts the other way round
  };

  using Reader = void (*)(const Json& config, const Family& family, ModelSpec& spec);

  std::string_view model_type;
  Reader experts = nullptr;  // null for a dense model
  Reader mixers = nullptr;   // null where only the MoE blocks run
  MoeNames names{};
  Defaults defaults{};
  Fixed fixed{};
  std::string_view outer_type{};  // of a multimodal config that may not name its text model's type
};

// Throws unless the model's type is known, and runs in this scope. `config` is the text model's part of
// `outer`.
const Family& find_family(const Json& outer, const Json& config, Scope scope);

}  // namespace expertly
