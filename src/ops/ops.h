// The GEMMs and norms of a decoder, each described by one value. Activations are BF16, a row for each
// token; strides are in elements; sums are in float32.
#pragma once

#include <optional>

#include "expertly/activation.h"
#include "expertly/routing.h"
#include "formats/weights.h"
#include "ops/peers.h"

namespace expertly {

// y = activation(W x * scale + bias). With several matrices in the stack (one for each attention head),
// matrix e reads x from column e * x_step, and writes y from column e * y_step.
struct LinearOp {
  Weights weights;
  int tokens = 0;
  const bf16* x = nullptr;
  int64_t x_stride = 0;
  void* y = nullptr;
  int64_t y_stride = 0;
  DType y_dtype = DType::bf16;  // or f32
  Activation activation{};
  float scale = 1;
  const int* x_rows = nullptr;  // if given, token t is row x_rows[t] of x
  int x_step = 0;
  int y_step = 0;
  bool by_slices = false;  // BF16 only: asks for an order of sums that is quick for a short, wide matrix
};

// y = activation(W x), for rows with no gaps.
inline LinearOp product(const Weights& weights, int tokens, const bf16* x, bf16* y,
                        const Activation& activation = {}) {
  return {weights, tokens, x, weights.cols, y, weights.rows, DType::bf16, activation};
}

// y = down(activation(up(x))), for rows with no gaps.
struct MlpOp {
  Weights up, down;
  Activation activation;
  int tokens = 0;
  const bf16* x = nullptr;
  bf16* y = nullptr;
};

// Chooses each token's experts, best first.
struct RouteOp {
  Routing rule;
  int experts = 0;
  Weights router;  // bf16_pair; one more row, if there is one, is the shared expert's gate
  const float* logit_bias = nullptr;
  const float* correction_bias = nullptr;  // changes the choice, never the weights
  int tokens = 0;
  const bf16* x = nullptr;
  int* ids = nullptr;            // [tokens, top_k]
  float* weights = nullptr;      // [tokens, top_k]
  float* shared_gate = nullptr;  // [tokens], written if the router has that row
  bool ids_given = false;        // they are read, not written; one out of range weighs nothing
};

// y = the sum over slots, in order, of weight * down(activation(up(x))), plus shared * shared_gate.
// An id outside [0, experts) contributes nothing.
struct ExpertsOp {
  Weights up, down;
  Activation activation;
  int top_k = 0;
  bool weight_on_input = false;
  int tokens = 0;
  const bf16* x = nullptr;
  const int* ids = nullptr;
  const float* weights = nullptr;
  bf16* y = nullptr;
  const bf16* shared = nullptr;
  const float* shared_gate = nullptr;
  int chosen_among = 0;  // all ranks' experts, if known; only estimates of the work use it

  int64_t pairs() const { return int64_t{tokens} * top_k; }
};

// y = rms_norm(x) * weight. With a residual stream, x * x_scale is first added to it, and the sum is
// what is normalised. y may be x.
struct NormOp {
  const float* weight = nullptr;
  float eps = 0;
  int tokens = 0;
  int width = 0;
  const bf16* x = nullptr;
  int64_t x_stride = 0;
  bf16* y = nullptr;
  int64_t y_stride = 0;
  float* residual = nullptr;
  float x_scale = 1;
  const int* token_ids = nullptr;           // if given, x is the embedding table and the stream starts here
  const float* earlier_residual = nullptr;  // if given, the stream is read here, and stays as it is
  std::byte* spare = nullptr;               // if given, spare_bytes() of room for an FP8 copy of y

  size_t spare_bytes() const {
    return size_t{1} * tokens * (width + sizeof(float) * ceil_div(width, kScaleBlock));
  }
  EX_HD const float* stream_before() const { return earlier_residual ? earlier_residual : residual; }
};

// A whole MoE block. The router writes the experts' ids and weights. Their `shared` may be left unwritten.
struct MoeOp {
  std::optional<RouteOp> route;
  std::optional<MlpOp> shared;
  ExpertsOp experts;
  std::optional<Peers> peers{};  // the tokens are this rank's own, and the ids count all ranks' experts
};

}  // namespace expertly
