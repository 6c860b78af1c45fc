#pragma once

#include "core/runtime.h"
#include "expertly/moe.h"
#include "moe/block.h"

namespace expertly {

// One call on a caller's tensors. It checks them, and converts those that are not aligned BF16 rows.
class Call {
 public:
  // What a call takes from the scratch for itself.
  static size_t scratch_bytes(int tokens, int width);
  static int checked_tokens(int64_t tokens, int top_k);

  // A rank with no tokens must still serve the others': hence `even_if_empty`.
  Call(const Backend& backend, Device device, const Tensor& x, int width, bool even_if_empty = false);

  int tokens() const { return tokens_; }
  Choices choices(const Tensor& ids, const Tensor& weights, int top_k) const;

  // Runs the operations that emit(program, x, y) lists for BF16 rows. `needed` includes scratch_bytes().
  void run(const Tensor* y, Workspace workspace, size_t needed,
           const std::function<void(Program&, const bf16*, bf16*)>& emit) const;

 private:
  void check(const char* name, const Tensor& tensor, int width, std::optional<DType> dtype) const;

  const Backend& backend_;
  Device device_;
  const Tensor& x_;
  int width_;
  bool even_if_empty_;
  int tokens_ = 0;
};

}  // namespace expertly
