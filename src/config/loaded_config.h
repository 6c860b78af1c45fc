#pragma once

#include "config/model_spec.h"

namespace expertly {

// The config that a model was built from, kept because its file may be overwritten. A refit replaces only
// tensors, so the files that it reads must describe the same computation.
class LoadedConfig {
 public:
  explicit LoadedConfig(const std::filesystem::path& folder_or_config);

  // Throws, naming the keys, if the folder's config.json computes something else. It may spell the same thing
  // in other words, or be absent.
  void require_same_maths(const std::filesystem::path& folder) const;

 private:
  std::vector<std::string> culprits(const Json& other, const std::filesystem::path& folder) const;

  Json json_;
  ModelSpec maths_;
};

}  // namespace expertly
