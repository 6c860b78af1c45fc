// Operations broken into steps, with their buffers laid out in scratch. A backend may launch the steps one by
// one, or hand them all to one kernel.
#pragma once

#include "backends/cuda/dispatch.h"
#include "ops/row_jobs.h"

namespace expertly::gpu {

// One matrix product. Its tokens are FP8 if takes_fp8_tokens() says so, and else BF16.
struct Gemm {
  struct Input {
    const void* data;
    int64_t stride;         // between tokens, in elements
    const float* scales;    // FP8 only: [tokens, ceil(cols / 128)]
    const int* rows;        // if given, token t is row rows[t]
    int step;               // columns from one expert's input to the next one's
    bool repeated = false;  // every token is row 0

    // Past the tile's end, its last token's.
    EX_HD uint32_t row_of(const Tile& tile, int token) const {
      const int row = tile.first_token + min(token, tile.tokens - 1);
      return rows ? rows[row] : repeated ? 0 : row;
    }
  };
  struct Output {
    void* data;
    DType dtype;  // bf16, f32, or e4m3 if the tiling requantises
    int64_t stride;
    float* scales;
    int step;
  };

  Weights weights;
  Activation activation;
  float scale;
  int tokens;  // at most this many, when they are sorted
  Input x;
  Output y;
  RoutedRows routed{};
  bool routed_earlier = false;  // an earlier product has waited for the routing, so this one need not
  QuantizeOp quantize{};        // if it has rows, each thread block first makes the FP8 tokens for itself
};

struct Tiling {
  static constexpr int kFewestTokens = 16;

  int id = 0;  // the backend's own
  int tile_tokens = kFewestTokens;
  bool requantizes = false;  // the first product can write FP8 for the second
  // So many groups of FP8 tokens are quicker to make in every thread block than in a kernel before.
  int own_groups = 0;
};

// A QuantizeOp or a SortOp that is not needed has no rows or no pairs. Scratch does not depend on the tiling.

struct LinearPlan {
  QuantizeOp quantize;
  Gemm gemm;

  LinearPlan(Carver& scratch, const LinearOp& op);
};

struct MlpPlan {
  Tiling tiling;
  QuantizeOp quantize;
  Gemm up;
  QuantizeOp requantize;
  Gemm down;

  // The first product's inputs are the op's tokens. It multiplies `rows` of them, where some may repeat.
  MlpPlan(Carver& scratch, const MlpOp& op, int rows, const Tiling& chosen = {});
};

// It has no pairs, unless the router's weight applies to the input.
WeighInputs weighing(Carver& scratch, const ExpertsOp& op);

struct ExpertsPlan {
  WeighInputs weigh;
  MlpPlan mlp;
  SortOp sort{};
  CombineOp combine;

  ExpertsPlan(Carver& scratch, const ExpertsOp& op, const Tiling& tiling = {});
};

}  // namespace expertly::gpu
