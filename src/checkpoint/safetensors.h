#pragma once

#include <functional>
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
// With `needed`, a shard that holds no tensor of an accepted name is not opened, and may be absent.
std::vector<Incoming> read_checkpoint(const std::filesystem::path& folder,
                                      const std::function<bool(const std::string&)>& needed = {});

}  // namespace expertly
