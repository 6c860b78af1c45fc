#pragma once

#include "model/step.h"
#include "ops/sparse.h"
#include "weights/layout.h"

namespace expertly {

// Some columns of a projection's output.
struct Rows {
  bf16* data = nullptr;
  int64_t stride = 0;
};

// A rule for each of a step's tokens, in place.
HeadsOp in_place(const HeadRule& rule, const Batch& batch, Rows x, int heads, int width);

// Keeps an entry for each block of tokens. The inputs of the unfinished blocks wait in a cache of their own,
// which slides like a window, so prefix hits and rejected drafts need nothing new.
class Compressor {
 public:
  struct Shape {
    int block = 1, width = 0;
    HeadRule input_rule{};  // for each token's values

    // These are as in PoolOp, and only for longer blocks.
    const float* bias = nullptr;
    bool overlaps = false;
    HeadRule rule{};

    // Of the pooled entries, as in BlockCache. The inputs that wait for them are always BF16.
    DType dtype = DType::bf16;
    int split = 0;
  };

  Compressor() = default;
  Compressor(Layout& layout, const Shape& shape);

  // Writes the entries of the blocks that the step finishes, and returns the cache.
  BlockCache emit(Program& program, const Step& step, Rows values, Rows gates = {}) const;

 private:
  int values() const { return shape_.width * (shape_.overlaps ? 2 : 1); }
  int input_width() const { return values() * (shape_.bias ? 2 : 1); }
  bool pools() const { return shape_.block > 1 || shape_.bias || shape_.rule.norm != HeadRule::Norm::none; }

  Shape shape_;
  int inputs_ = 0, entries_ = 0;  // caches
};

}  // namespace expertly
