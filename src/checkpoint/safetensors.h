#pragma once

#include <memory>

#include "checkpoint/file.h"
#include "expertly/tensor.h"

namespace expertly {

// A tensor on its way into a model: in memory, or in a file.
struct Incoming {
  std::string name;
  Tensor tensor;
  std::shared_ptr<const File> file{};
  size_t offset = 0;

  size_t bytes() const { return tensor.size() * size_of(tensor.dtype); }
};

std::vector<Incoming> read_safetensors(const std::filesystem::path& path);

bool has_checkpoint(const std::filesystem::path& folder);

// The headers of model.safetensors, or of every shard that the index names, in file order.
std::vector<Incoming> read_checkpoint(const std::filesystem::path& folder);

}  // namespace expertly
