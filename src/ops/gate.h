// The gate on a mixer's output, with the norm that some mixers put before or after it.
#pragma once

#include "formats/job.h"
#include "ops/formulas.h"

namespace expertly {

// Where each head's values lie in the rows of a projection's output.
struct HeadColumns {
  const bf16* data = nullptr;
  int64_t stride = 0;  // between tokens
  int head_step = 0;

  // Heads may come in runs of `run`, which are `run_step` apart.
  int run = INT32_MAX;
  int run_step = 0;

  EX_HD const bf16* at(int64_t token, int head) const {
    return data + token * stride + head / run * run_step + head % run * head_step;
  }
};

// Within 2e-5 of log(1 + exp(x)). Small values keep that relative error, since a slow decay adds up many of
// them.
EX_HD float softplus(float x) {
#ifdef __CUDA_ARCH__
  const float power = __expf(x), logarithm = __logf(1 + power);
#else
  const float power = expf(x), logarithm = logf(1 + power);
#endif
  return x > 20 ? x : power < 1.0F / 32 ? power * (1 - power * (0.5F - power * (1.0F / 3))) : logarithm;
}

// y *= function(gate), in place.
struct GateOp {
  enum class Function : uint8_t { sigmoid, silu, softplus };
  enum class Norm : uint8_t { none, before, after };  // RMS, over each head

  int tokens = 0, heads = 0, width = 0;
  bf16* y = nullptr;  // [tokens, heads, width]
  HeadColumns gate{};
  bool one_for_each_head = false;  // rather than for each element
  Function function = Function::sigmoid;
  Norm norm = Norm::none;
  const float* weight = nullptr;
  int weight_step = 0;  // between heads
  float eps = 0;

  EX_HD float factor(float x) const {
    if (function == Function::softplus) return softplus(x);
    return (function == Function::silu ? x : 1) * quick_sigmoid(x);
  }

  EX_HD float inverse_rms(float squares) const {
    return 1 / sqrtf(squares / static_cast<float>(width) + eps);
  }
};

// One head of one token, for a team of any size.
template <class Team>
EX_HD void gate_head(Team team, const GateOp& op, int64_t token, int head) {
  bf16* y = op.y + (token * op.heads + head) * op.width;
  const Source values{y};
  const Source gates{op.gate.at(token, head), DType::bf16, 0, op.one_for_each_head ? 0 : 1};
  const auto apply_gate = [&](int col, float (&run)[8]) {
    float gate[8];
    gates.load8(0, col, op.width, gate);
    EX_UNROLL for (int i = 0; i < 8; ++i) run[i] *= op.factor(gate[i]);
  };

  float inverse_rms = 1;
  if (op.norm != GateOp::Norm::none) {
    float squares = 0;
    for (int col = 8 * team.rank(); col < op.width; col += 8 * team.size()) {
      float run[8];
      values.load8(0, col, op.width, run);
      if (op.norm == GateOp::Norm::after) apply_gate(col, run);
      EX_UNROLL for (const float value : run) squares = fmaf(value, value, squares);
    }
    inverse_rms = op.inverse_rms(team.sum(squares));
  }
  for (int col = 8 * team.rank(); col < op.width; col += 8 * team.size()) {
    float run[8];
    values.load8(0, col, op.width, run);
    apply_gate(col, run);
    bf16 rounded[8];
    EX_UNROLL for (int i = 0; i < 8; ++i) {
      const bool weighs = op.weight && col + i < op.width;
      rounded[i] = bf16(run[i] * (weighs ? inverse_rms * op.weight[head * op.weight_step + col + i] : 1));
    }
    store8(y + col, rounded, op.width - col);
  }
}

}  // namespace expertly
