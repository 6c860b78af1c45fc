// Attention residuals: a block reads a softmax mix of the residual stream and of some of its earlier states.
#pragma once

#include "formats/numbers.h"

namespace expertly {

struct MixResiduals {
  static constexpr int kMaxSaved = 15;

  int tokens, width;
  float eps;
  const float* norm;  // a vector v scores rms_norm(v) . (norm * direction)
  const float* direction;

  // These are first added to the stream, as in a NormOp.
  const bf16* x;
  float x_scale;
  const int* token_ids;

  float* stream;
  int saved_count = 0;
  const bf16* saved[kMaxSaved] = {};  // each [tokens, width]
  bf16* save_to = nullptr;            // if given, the stream moves here, and starts again from zero
  bf16* y = nullptr;

  int64_t tasks() const { return tokens; }

  // Each member keeps to its own columns, so none reads what another writes.
  template <class Team>
  EX_HD void operator()(Team team, int64_t token) const {
    const int64_t first = token * width;
    const bf16* added = x + (token_ids ? token_ids[token] : token) * width;
    for (int i = team.rank(); i < width; i += team.size())
      stream[first + i] = fmaf(static_cast<float>(added[i]), x_scale, token_ids ? 0 : stream[first + i]);
    const auto value = [&](int vector, int i) {
      return vector < saved_count ? static_cast<float>(saved[vector][first + i]) : stream[first + i];
    };

    float scores[kMaxSaved + 1] = {};
    float top = -INFINITY;
    EX_UNROLL for (int vector = 0; vector <= kMaxSaved; ++vector) {
      if (vector > saved_count) break;
      float squares = 0, dot = 0;
      for (int i = team.rank(); i < width; i += team.size()) {
        squares = fmaf(value(vector, i), value(vector, i), squares);
        dot = fmaf(value(vector, i), norm[i] * direction[i], dot);
      }
      const float inverse_rms = 1 / sqrtf(team.sum(squares) / static_cast<float>(width) + eps);
      scores[vector] = team.sum(dot) * inverse_rms;
      top = max(top, scores[vector]);
    }
    float total = 0;
    EX_UNROLL for (int vector = 0; vector <= kMaxSaved; ++vector) {
      if (vector <= saved_count) total += scores[vector] = expf(scores[vector] - top);
    }

    for (int i = team.rank(); i < width; i += team.size()) {
      float sum = 0;
      EX_UNROLL for (int vector = 0; vector <= kMaxSaved; ++vector) {
        if (vector <= saved_count) sum = fmaf(scores[vector], value(vector, i), sum);
      }
      y[first + i] = bf16(sum / total);
      if (!save_to) continue;
      save_to[first + i] = bf16(stream[first + i]);
      stream[first + i] = 0;
    }
  }
};

}  // namespace expertly
