#include "config/loaded_config.h"

#include "checkpoint/file.h"
#include "core/check.h"

namespace expertly {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kTextSection = "text_config";

bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

// The spec, less what changes no logit and what the tensors decide. Any field that is added to it counts.
ModelSpec maths_of(const Json& config, const std::filesystem::path& folder) {
  ModelSpec spec = read_model_spec(config, folder, Scope::whole_model);
  spec.family = {};
  spec.names = {};
  spec.quantization = {};
  spec.end_tokens = {};
  spec.max_positions = spec.prediction_layers = 0;
  spec.mtp_kind = MtpKind::none;
  spec.tied_embeddings = spec.expects_correction_bias = false;
  return spec;
}

Json text_of(const Json& config) { return config.has(kTextSection) ? config.object(kTextSection) : config; }

}  // namespace

LoadedConfig::LoadedConfig(const std::filesystem::path& folder_or_config)
    : json_(Json::read(is_file(folder_or_config) ? folder_or_config : folder_or_config / kConfig)),
      maths_(maths_of(json_, is_file(folder_or_config) ? folder_or_config.parent_path() : folder_or_config)) {
}

// Changes our config one key at a time, to see which matter. Keys that the other lacks are tried last, since
// it may only spell them differently.
std::vector<std::string> LoadedConfig::culprits(const Json& other,
                                                const std::filesystem::path& folder) const {
  const Json ours = text_of(json_), theirs = text_of(other);
  const auto matters = [&](const std::string& key) {
    try {
      return maths_of(json_.with(json_.has(kTextSection) ? kTextSection : "", key, theirs), folder) != maths_;
    } catch (const Error&) {
      return true;
    }
  };
  std::vector<std::string> found;
  for (const bool in_theirs : {true, false}) {
    for (const std::string& key : (in_theirs ? theirs : ours).keys()) {
      if (theirs.has(key) == in_theirs && matters(key))
        found.push_back(fmt::format("{} is {}, not {}", key, theirs.show(key), ours.show(key)));
    }
    if (!found.empty()) break;
  }
  return found;
}

void LoadedConfig::require_same_maths(const std::filesystem::path& folder) const {
  if (!is_listed(folder / kConfig)) return;
  const Json other = Json::read(folder / kConfig);
  if (maths_of(other, folder) == maths_) return;
  const std::vector<std::string> keys = culprits(other, folder);
  fail("{} describes another model than the one loaded, and a refit replaces only tensors: {}",
       other.origin(), keys.empty() ? "several keys differ" : fmt::to_string(fmt::join(keys, "; ")));
}

}  // namespace expertly
