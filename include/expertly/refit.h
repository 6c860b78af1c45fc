#pragma once

#include <functional>
#include <memory>
#include <span>

#include "expertly/tensor.h"

namespace expertly {

class WeightStore;

// Called with bytes done and bytes in all. It may throw to stop the work.
using Progress = std::function<void(size_t, size_t)>;

// One replacement of a model's or a layer's weights, in place. If it ends without a commit after it has
// written anything, the owner refuses to run until a later refit has rewritten those tensors.
class Refit {
 public:
  Refit(Refit&&) noexcept = default;
  Refit& operator=(Refit&&) = delete;
  ~Refit();

  // Checks the whole bucket, then writes it. Tensors on a GPU must be ready to read; the caller may
  // reuse them as soon as this returns. A bucket that fails the check leaves the refit open.
  void load(std::span<const NamedTensor> bucket);

  // Checks coverage and rebuilds what derives from the weights. The refit is over even if this throws.
  void commit();

  // Ends it without a commit, as destruction does. The owner's errors then give this reason.
  void abandon(const std::string& reason) noexcept;

 private:
  friend class LLM;
  friend class Moe;
  Refit(std::shared_ptr<WeightStore> store, bool partial);

  std::shared_ptr<WeightStore> store_;  // null once the refit is over
};

}  // namespace expertly
