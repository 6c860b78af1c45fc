// The cost model that picks a tile shape: a roofline, with whole waves of tiles.
#include "backends/hopper/tiles.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace expertly::hopper {
namespace {

// Estimates of an SM's rates, in cycles and bytes. bench/tile_forms.cpp shows how well they choose.
constexpr double kMemoryBytesPerCycle = 16;  // its share of HBM: 4.2 TB/s over 132 SMs at 2 GHz
constexpr double kCacheBytesPerCycle = 40;
constexpr double kStageCycles = 160;        // a warpgroup's waiting and signalling
constexpr double kExpandCycles = 160;       // for 64 x 64 four-bit weights
constexpr double kShortRunPenalty = 1.025;  // HBM gives less when it is read 128 bytes at a time
constexpr double kCyclesToStoreSum = 1.0 / 24;

double estimate_cycles(const Weights& weights, TileChoice choice, int tokens, bool routed,
                       int multiprocessors) {
  TileShape shape = tile_shape(weights.format, choice.form);
  shape.tokens = min(shape.tokens, choice.tokens);
  const double active = routed ? expected_experts(weights.experts, tokens) : weights.experts;
  const double each = routed ? tokens / active : tokens;
  // Routed counts scatter by about their square root, which rounds the steps of the ceiling off.
  const double scatter = routed ? std::sqrt(each) : 0;
  double token_tiles = 0;
  for (const double deviations : {-1.3, -0.5, 0.0, 0.5, 1.3}) {
    token_tiles += std::max(1.0, std::ceil((each + deviations * scatter) / shape.tokens)) / 5;
  }
  const double width = each / token_tiles;

  const double blocks = ceil_div(weights.cols, block_cols(weights.format));
  const double matrix_bytes = static_cast<double>(weights.bytes_of_rows(weights.rows)) * weights.parts;
  const double row_tiles = ceil_div(weights.rows * weights.parts, shape.rows);
  const double least = kStageCycles / shape.blocks + (is_four_bit(weights.format) ? kExpandCycles : 0);
  // Where tokens are the B operand, scaling FP8 sums takes longer than making them.
  const double token_cycles = is_fp8(weights.format) && choice.form == Form::medium ? 4 : 2;
  const double multiply =
      blocks * shape.rows / 64 * std::max(token_cycles * width + shape.token_multiple, least);
  const double fetch = (matrix_bytes / row_tiles + blocks * width * kBlockBytes) / kCacheBytesPerCycle;
  const double tile = std::max(multiply, fetch) + shape.rows * width * kCyclesToStoreSum;

  const double compute = std::ceil(active * token_tiles * row_tiles / multiprocessors) * tile;
  const double memory = active * matrix_bytes / (kMemoryBytesPerCycle * multiprocessors) *
                        (shape.blocks > 1 ? 1 : kShortRunPenalty);
  // The two overlap, but not perfectly.
  return std::max(compute, memory) + 0.25 * std::min(compute, memory);
}

}  // namespace

std::string_view name_of(Form form) {
  return std::array{"streaming", "medium", "large"}.at(static_cast<size_t>(form));
}

double expected_experts(int experts, int64_t pairs) {
  return experts * (1 - std::pow(1 - 1.0 / experts, pairs));
}

TileChoice choose_tiles(std::span<const Weights> matrices, int tokens, bool routed, int multiprocessors) {
  // The last three cut a dense GEMM's tiles narrower, to give more SMs work.
  constexpr TileChoice kChoices[] = {{Form::streaming, 16}, {Form::medium, 128}, {Form::large, 256},
                                     {Form::medium, 64},    {Form::medium, 32},  {Form::large, 64}};
  return std::ranges::min(std::span(kChoices).first(routed ? 3 : 6), {}, [&](TileChoice choice) {
    double cycles = 0;
    for (const Weights& weights : matrices)
      cycles += estimate_cycles(weights, choice, tokens, routed, multiprocessors);
    return cycles;
  });
}

}  // namespace expertly::hopper
