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

EX_HD float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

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
};

// One head of one token, for a team of any size. `x` is that head of op.y, or what it would hold.
template <class Team>
EX_HD void gate_head(Team team, const GateOp& op, const bf16* x, int64_t token, int head) {
  const Source values{x};
  const Source gates{op.gate.at(token, head), DType::bf16, 0, op.one_for_each_head ? 0 : 1};
  const auto apply_gate = [&](int col, float (&run)[8]) {
    float gate[8];
    gates.load8(0, col, op.width, gate);
    EX_UNROLL for (int i = 0; i < 8; ++i) {
      run[i] *= op.function == GateOp::Function::softplus ? softplus(gate[i])
                : op.function == GateOp::Function::silu   ? gate[i] * quick_sigmoid(gate[i])
                                                          : quick_sigmoid(gate[i]);
    }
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
    inverse_rms = 1 / sqrtf(team.sum(squares) / static_cast<float>(op.width) + op.eps);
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
    store8(op.y + (token * op.heads + head) * op.width + col, rounded, op.width - col);
  }
}

}  // namespace expertly
