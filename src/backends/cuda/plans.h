// Operations broken into phases, with their buffers laid out in scratch. A backend may launch the phases one
// by one, or hand them all to one kernel.
#pragma once

#include "backends/cuda/dispatch.h"
#include "ops/row_jobs.h"

namespace expertly::gpu {

// One GEMM, dense or grouped by expert. Its tokens are FP8 if takes_fp8_tokens() says so, and else BF16. No
// kernel uses split-K, so a token's bits depend on neither its batch nor the tile shape.
struct Gemm {
  struct Input {
    const void* data;
    int64_t stride;         // between tokens, in elements
    const float* scales;    // FP8 only: [tokens, ceil(cols / 128)]
    const int* rows;        // if given, token t is row rows[t]
    int expert_stride;      // columns from one expert's input to the next one's
    bool repeated = false;  // every token is row 0

    // The row of `data` that holds one of a tile's tokens. A token past the tile's end gets the last one's
    // row.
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
    int expert_stride;
  };

  Weights weights;
  Activation activation;
  float scale;
  int tokens;  // at most this many, when they are sorted
  Input x;
  Output y;
  bool by_slices = false;  // see hopper::kSliceBlocks
  RoutedRows routed{};
  bool routed_earlier = false;  // an earlier GEMM has waited for the routing, so this one need not
  QuantizeOp quantize{};        // if it has rows, each thread block first makes the FP8 tokens for itself

  EX_HD bool has_affines() const { return has_row_scales(weights.format) || weights.bias || scale != 1; }
};

struct Tiling {
  static constexpr int kMinTokens = 16;

  int id = 0;  // the backend's Form
  int tile_tokens = kMinTokens;
  bool requantizes = false;  // the first GEMM can write FP8 for the second
  // Up to this many groups of 128 activations are quantised by every thread block of the GEMM, which saves a
  // launch.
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

  // The first GEMM's inputs are the op's tokens. It multiplies `rows` of them, where some may repeat.
  MlpPlan(Carver& scratch, const MlpOp& op, int rows, const Tiling& chosen = {});
};

// The job that scales each pair's input. It has no pairs unless the router's weight applies to the input.
WeighInputs weighing(Carver& scratch, const ExpertsOp& op);

struct ExpertsPlan {
  WeighInputs weigh;
  MlpPlan mlp;
  SortOp sort{};
  CombineOp combine;

  ExpertsPlan(Carver& scratch, const ExpertsOp& op, const Tiling& tiling = {});
};

}  // namespace expertly::gpu
