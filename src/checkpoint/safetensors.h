#pragma once

#include <functional>

#include "checkpoint/incoming.h"

namespace expertly {

std::vector<Incoming> read_safetensors(const std::filesystem::path& path);

bool has_checkpoint(const std::filesystem::path& folder);

// The headers of model.safetensors, or of every shard that the index names, in file order.
// With `needed`, a shard that holds no tensor of an accepted name is not opened, and may be absent.
std::vector<Incoming> read_checkpoint(const std::filesystem::path& folder,
                                      const std::function<bool(const std::string&)>& needed = {});

}  // namespace expertly
