#include "backends/cpu/products.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vectorise.h"
#include "core/parallel.h"
#include "ops/formulas.h"

namespace expertly::cpu {
namespace {

// Experts take this many tokens at a time, which bounds the scratch.
constexpr int kSliceTokens = 2048;

void store_floats(void* array, DType dtype, int64_t first, std::span<const float> values) {
  if (dtype == DType::f32) {
    std::ranges::copy(values, static_cast<float*>(array) + first);
  } else {
    std::ranges::transform(values, static_cast<bf16*>(array) + first,
                           [](float value) { return bf16(value); });
  }
}

// A product's tokens, as multiply_panel wants them for these weights.
class TokenRows {
 public:
  // The extra cache line keeps rows whose size is a power of two out of each other's sets.
  TokenRows(Carver& scratch, int64_t rows, const Weights& weights)
      : cols_(weights.cols),
        paired_(takes_pairs(weights)),
        words_(paired_ ? cols_ / 2 : cols_),
        stride_(round_up(words_, kMaxLanes) + kMaxLanes),
        data_(scratch.take<float>(rows * stride_)) {}

  float* operator[](int64_t row) const { return data_ + row * stride_; }
  void pad(int64_t row) const { std::fill((*this)[row] + words_, (*this)[row + 1], 0.0F); }

  void store(int64_t row, int first, std::span<const float> values) const {
    store_floats((*this)[row], paired_ ? DType::bf16 : DType::f32, first, values);
  }

  void fill(int64_t row, const bf16* from) const {
    if (paired_) {
      std::memcpy((*this)[row], from, cols_ * sizeof(bf16));
    } else {
      std::transform(from, from + cols_, (*this)[row], [](bf16 value) { return static_cast<float>(value); });
    }
    pad(row);
  }

 private:
  int cols_;
  bool paired_;
  int words_;
  int64_t stride_;
  float* data_;
};

// Up to kPanelTokens tokens of one expert.
struct TokenTile {
  int expert, first, tokens;
};

struct ScaledInput {
  const float* values;
  float scale;
};

// Whole rows of the panel, so that every loop has a fixed length; those past the matrix's end hold zeros.
void finish_sums(const Weights& matrix, int first_row, int rows, std::span<const float> scales,
                 PanelSums& sums) {
  for (size_t t = 0; t < scales.size(); ++t) {
    std::fill(sums[t] + rows, sums[t] + kPanelRows, 0.0F);
    for (float& sum : sums[t]) sum *= scales[t];
    for (int r = 0; matrix.bias && r < rows; ++r) sums[t][r] += matrix.bias[first_row + r];
  }
}

// In place, into the first of the two.
void activate(const Activation activation, int tokens, PanelSums (&sums)[2]) {
  with_activation(activation, [&](const auto& apply) {
    for (int t = 0; t < tokens; ++t) {
      for (int r = 0; r < kPanelRows; ++r) {
        if constexpr (kTakesGate<decltype(apply)>) {
          sums[0][t][r] = apply(sums[0][t][r], sums[1][t][r]);
        } else {
          sums[0][t][r] = apply(sums[0][t][r]);
        }
      }
    }
  });
}

void multiply_and_activate(const Weights& weights, const Activation& activation, int expert, Panel panel,
                           std::span<const float> scales, PanelSums (&sums)[2]) {
  vectorise([&] {
    for (int part = 0; part < weights.parts; ++part) {
      panel.matrix = weights.matrix(expert, part);
      multiply_panel(panel, sums[part]);
      finish_sums(panel.matrix, panel.first_row, panel.rows, scales, sums[part]);
    }
    activate(activation, panel.tokens, sums);
  });
}

// Calls store(token, first row, values) for one panel of the tile's outputs. input(token) gives a
// ScaledInput.
template <class Input, class Store>
void multiply_tile(const Weights& weights, const Activation& activation, const TokenTile& tile, int panel,
                   const Input& input, const Store& store) {
  const float* x[kPanelTokens];
  float scales[kPanelTokens];
  for (int t = 0; t < tile.tokens; ++t) {
    const ScaledInput token = input(tile.first + t);
    x[t] = token.values;
    scales[t] = token.scale;
  }
  const int first_row = panel * kPanelRows;
  const int rows = std::min(kPanelRows, weights.rows - first_row);
  alignas(64) PanelSums sums[2];
  multiply_and_activate(weights, activation, tile.expert, {{}, first_row, rows, x, tile.tokens},
                        std::span(scales, tile.tokens), sums);
  vectorise([&] {
    for (int t = 0; t < tile.tokens; ++t)
      store(tile.first + t, first_row, std::span<const float>(sums[0][t], rows));
  });
}

struct ExpertBuffers {
  int64_t tokens, pairs;
  int* starts;  // of each expert's rows
  int* pair_of_row;
  int* row_of_pair;
  TokenTile* tiles;
  TokenRows inputs, inner;
  float* outputs;

  ExpertBuffers(Carver& scratch, const ExpertsOp& op)
      : tokens(std::min(op.tokens, kSliceTokens)),
        pairs(tokens * op.top_k),
        starts(scratch.take<int>(op.up.experts + 1)),
        pair_of_row(scratch.take<int>(pairs)),
        row_of_pair(scratch.take<int>(pairs)),
        tiles(scratch.take<TokenTile>(pairs / kPanelTokens + op.up.experts)),
        inputs(scratch, tokens, op.up),
        inner(scratch, pairs, op.down),
        outputs(scratch.take<float>(pairs * op.down.rows)) {}
};

// Returns the number of tiles.
int sort_by_expert(const int* ids, int pairs, int experts, const ExpertBuffers& buffers) {
  const auto in_range = [&](int id) { return id >= 0 && id < experts; };
  int* starts = buffers.starts;
  std::fill_n(starts, experts + 1, 0);
  for (int pair = 0; pair < pairs; ++pair) {
    if (in_range(ids[pair])) ++starts[ids[pair] + 1];
  }
  std::partial_sum(starts, starts + experts + 1, starts);

  int tiles = 0;
  for (int expert = 0; expert < experts; ++expert) {
    for (int first = starts[expert]; first < starts[expert + 1]; first += kPanelTokens) {
      buffers.tiles[tiles++] = {expert, first, std::min(kPanelTokens, starts[expert + 1] - first)};
    }
  }
  for (int pair = 0; pair < pairs; ++pair) {
    const int row = in_range(ids[pair]) ? starts[ids[pair]]++ : -1;
    buffers.row_of_pair[pair] = row;
    if (row < 0) continue;
    buffers.pair_of_row[row] = pair;
    buffers.inner.pad(row);
  }
  return tiles;
}

void run_slice(const ExpertsOp& op, int64_t first_token, int tokens, const ExpertBuffers& buffers) {
  const float* weights = op.weights + first_token * op.top_k;
  const int64_t tiles =
      sort_by_expert(op.ids + first_token * op.top_k, tokens * op.top_k, op.up.experts, buffers);
  parallel_for(tokens, [&](int64_t t) { buffers.inputs.fill(t, op.x + (first_token + t) * op.up.cols); });

  const auto multiply = [&](const Weights& stack, const Activation& activation, const auto& input,
                            const auto& store) {
    const int panels = ceil_div(stack.rows, kPanelRows);
    parallel_for(tiles * panels, [&](int64_t task) {
      multiply_tile(stack, activation, buffers.tiles[task / panels], static_cast<int>(task % panels), input,
                    store);
    });
  };
  const auto token_of = [&](int row) {
    const int pair = buffers.pair_of_row[row];
    return ScaledInput{buffers.inputs[pair / op.top_k], op.weight_on_input ? weights[pair] : 1};
  };
  const int64_t width = op.down.rows;
  multiply(op.up, op.activation, token_of, [&](int row, int first, std::span<const float> values) {
    buffers.inner.store(row, first, values);
  });
  multiply(
      op.down, {}, [&](int row) { return ScaledInput{buffers.inner[row], 1}; },
      [&](int row, int first, std::span<const float> values) {
        std::ranges::copy(values, buffers.outputs + row * width + first);
      });

  parallel_for(tokens, [&](int64_t t) {
    thread_local std::vector<float> memory;
    memory.assign(width, 0);
    float* sums = memory.data();
    for (int64_t pair = t * op.top_k; pair < (t + 1) * op.top_k; ++pair) {
      if (buffers.row_of_pair[pair] < 0) continue;
      const float* output = buffers.outputs + buffers.row_of_pair[pair] * width;
      const float weight = op.weight_on_input ? 1 : weights[pair];
      for (int i = 0; i < width; ++i) sums[i] += weight * output[i];
    }
    const int64_t token = first_token + t;
    const float gate = op.shared_gate ? op.shared_gate[token] : 1;
    for (int i = 0; i < width; ++i) {
      op.y[token * width + i] =
          bf16(op.shared ? sums[i] + gate * static_cast<float>(op.shared[token * width + i]) : sums[i]);
    }
  });
}

}  // namespace

size_t linear_scratch_bytes(const LinearOp& op) {
  return carved_size<TokenRows>(int64_t{op.weights.experts} * op.tokens, op.weights);
}

void linear(const LinearOp& op, std::byte* scratch) {
  const int64_t matrices = op.weights.experts;
  Carver carver(scratch);
  const TokenRows inputs(carver, matrices * op.tokens, op.weights);
  parallel_for(matrices * op.tokens, [&](int64_t row) {
    const int64_t token = row % op.tokens;
    inputs.fill(row,
                op.x + (op.x_rows ? op.x_rows[token] : token) * op.x_stride + row / op.tokens * op.x_step);
  });

  const int panels = ceil_div(op.weights.rows, kPanelRows);
  const int tiles = ceil_div(op.tokens, kPanelTokens);
  parallel_for(matrices * tiles * panels, [&](int64_t task) {
    const int64_t matrix = task / panels / tiles;
    const int first = static_cast<int>(task / panels % tiles) * kPanelTokens;
    multiply_tile(
        op.weights, op.activation,
        {static_cast<int>(matrix), first, std::min(kPanelTokens, op.tokens - first)},
        static_cast<int>(task % panels),
        [&](int token) { return ScaledInput{inputs[matrix * op.tokens + token], op.scale}; },
        [&](int token, int output, std::span<const float> values) {
          store_floats(op.y, op.y_dtype, token * op.y_stride + matrix * op.y_step + output, values);
        });
  });
}

size_t experts_scratch_bytes(const ExpertsOp& op) { return carved_size<ExpertBuffers>(op); }

void experts(const ExpertsOp& op, std::byte* scratch) {
  Carver carver(scratch);
  const ExpertBuffers buffers(carver, op);
  for (int first = 0; first < op.tokens; first += kSliceTokens) {
    run_slice(op, first, std::min(kSliceTokens, op.tokens - first), buffers);
  }
}

}  // namespace expertly::cpu
