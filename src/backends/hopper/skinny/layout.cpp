#include "backends/hopper/skinny/layout.h"

#include <algorithm>

#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper::skinny {
namespace {

constexpr int kMinStages = 4;                     // one for each warpgroup, and one more on its way
constexpr int kSpareBytes = 16 * kMaxBandTokens;  // that the instruction's spare columns read past the inputs

int strips_of(const Weights& weights) { return ceil_div(weights.rows * weights.parts, kStripRows); }

double matrix_bytes(const Weights& weights) {
  return static_cast<double>(weights.bytes_of_rows(weights.rows)) * weights.parts;
}

// The bytes that a problem's blocks read together, if its tokens choose their experts at random.
double expected_bytes(const Problem& problem) {
  const gpu::Gemm& gemm = problem.gemm;
  return matrix_bytes(gemm.weights) * (problem.routed ? expected_experts(gemm.weights.experts, gemm.tokens)
                                                      : ceil_div(gemm.tokens, kMaxBandTokens));
}

void cut_tiles(Problem& problem, int strips) {
  const Weights& weights = problem.gemm.weights;
  problem.tile_strips = strips;
  problem.tile_outputs = problem.tile_strips * kStripRows / weights.parts;
  problem.row_tiles = ceil_div(weights.rows, problem.tile_outputs);
  problem.k_tiles = ceil_div(weights.cols, stage_cols(weights.format));
  problem.padded_cols = problem.k_tiles * stage_cols(weights.format);
  problem.stage_bytes = problem.tile_strips * strip_bytes(weights.format);
  const bool four_bit = is_four_bit(weights.format);
  problem.box_step = mapped_block_size(weights.format) * (four_bit ? stage_blocks(weights.format) : 1);
  problem.second_box = four_bit ? 0 : problem.stage_bytes / 2;
  problem.has_affines = problem.gemm.has_affines();
  problem.pieces = problem.padded_cols / (is_fp8(weights.format) ? 16 : 8);
  problem.team = min(round_up(problem.pieces, 32), kConsumers);
  problem.teams = kConsumers / problem.team;
}

int column_bytes(const Problem& problem) { return 16 * problem.pieces; }

// Gives every buffer its offset, and the ring what is left. False if that is too little for so many tiles.
bool assign_memory(Problem& problem, int block_tiles) {
  const gpu::Gemm& gemm = problem.gemm;
  const int pairs = problem.routed ? gemm.tokens : 0;
  int64_t start = kHeaderAt;
  const auto take = [&](int64_t bytes) { return static_cast<int>(start = (start - bytes) / 16 * 16); };
  problem.bands = take(sizeof(Band) * max(min(pairs, pairs / problem.band_tokens + gemm.weights.experts), 1));
  problem.rows = take(sizeof(Rows) * max(pairs, problem.band_tokens));
  problem.ids = take(sizeof(int16_t) * pairs);
  problem.counts = take(sizeof(int) * gemm.weights.experts);
  const int groups = min(block_tiles, kGroups);
  const int scaled_strips = is_fp8(problem.gemm.weights.format)
                                ? (block_tiles > kGroups ? 2 : 1) * kGroups * problem.tile_strips
                                : 0;
  problem.weight_scales = take(4 * sizeof(float) * scaled_strips * problem.k_tiles);
  problem.input_scales = take(sizeof(float) * problem.columns * (problem.padded_cols / kScaleBlock));
  problem.inputs = take(int64_t{problem.columns} * column_bytes(problem) + kSpareBytes);

  // wgmma also reads where a narrow tile's missing strips would lie.
  const int missing =
      is_four_bit(gemm.weights.format) ? 0 : (4 - problem.tile_strips) * kStripRows * kBlockBytes;
  const int64_t all_stages = int64_t{block_tiles} * problem.k_tiles;
  const int64_t room = min<int64_t>(start, kFollowingBytes - missing) / problem.stage_bytes;
  problem.stages = static_cast<int>(std::min({room, all_stages, int64_t{kMaxStages}}));
  if (problem.stages < min<int64_t>(kMinStages, all_stages)) return false;
  problem.early_k_tiles = max(early_stages(problem.stage_bytes) / groups, 1);
  problem.overlaps = problem.stages >= min<int64_t>(3 * groups, all_stages);
  return true;
}

bool lay_out_dense(Problem& problem, int blocks) {
  const int tokens = problem.gemm.tokens;
  const int strips = strips_of(problem.gemm.weights);
  // SMs that would have no strip take some of the tokens. They read the same weights, which L2 serves.
  const int spread = ceil_div(tokens, max(blocks / strips, 1));
  for (const int most : {kMaxBandTokens, 8}) {
    const int token_tiles = ceil_div(tokens, min(spread, most));
    if (token_tiles > blocks) return false;
    problem.band_tokens = ceil_div(tokens, token_tiles);
    problem.columns = problem.band_tokens | 1;
    const int block_strips = ceil_div(strips, blocks / token_tiles);
    cut_tiles(problem, ceil_div(block_strips, ceil_div(block_strips, 4)));
    problem.block_tiles = ceil_div(problem.row_tiles, blocks / token_tiles);
    problem.row_blocks = ceil_div(problem.row_tiles, problem.block_tiles);
    problem.blocks = problem.row_blocks * token_tiles;
    problem.rereads = token_tiles > 1;
    if (assign_memory(problem, problem.block_tiles)) return true;
  }
  return false;
}

// What a dense problem's block reads. Expanding four-bit tiles takes as long in a short round as in a full
// one.
double block_bytes(const Problem& problem) {
  const bool whole_rounds = is_four_bit(problem.gemm.weights.format) && problem.block_tiles > kGroups;
  return 1.0 * round_up(problem.block_tiles, whole_rounds ? kGroups : 1) * problem.k_tiles *
         problem.stage_bytes;
}

bool lay_out_routed(Problem& problem, int blocks, int tokens) {
  const gpu::Gemm& gemm = problem.gemm;
  cut_tiles(problem, 4);
  problem.blocks = blocks;
  problem.block_share = ceil_div<uint32_t>(1U << 31, blocks);
  if (int64_t{gemm.tokens} * problem.row_tiles * blocks > INT32_MAX) return false;
  // An expert with more tokens than a band holds is read again. Wider bands leave less room for the ring.
  const int enough = min(tokens, 2 + 3 * gemm.tokens / gemm.weights.experts);
  for (const int most : {kMaxBandTokens, 8, 4}) {
    if (most == kMaxBandTokens && enough <= 8) continue;
    if (most < min(enough, kMaxBandTokens)) break;
    problem.band_tokens = min(tokens, most);
    // A block seldom has more than two experts, and stages them together if there is room.
    constexpr int kCheapBytes = 16 << 10;
    problem.columns =
        std::clamp(kCheapBytes / column_bytes(problem), problem.band_tokens, 2 * problem.band_tokens) | 1;
    if (assign_memory(problem, INT16_MAX)) return true;
  }
  return false;
}

}  // namespace

bool lay_out(Params& params, int blocks) {
  auto& [first, second] = params.problems;
  if (first.gemm.weights.format == Format::mxfp4_fp8 || second.gemm.weights.format == Format::mxfp4_fp8)
    return false;
  if (second.gemm.tokens > 0) {
    // The second problem takes the fewest blocks with which it does not finish last. Real tokens share more
    // experts than random ones.
    const double bytes = expected_bytes(first) * (first.routed ? 0.8 : 1);
    bool fits = false;
    for (int count = 1; count <= blocks / 2; ++count) {
      fits = lay_out_dense(second, count);
      if (fits &&
          (block_bytes(second) <= bytes / (blocks - count) || second.block_tiles * second.tile_strips == 1))
        break;
    }
    if (!fits) return false;
  }
  const int own = blocks - second.blocks;
  if (!(first.routed ? lay_out_routed(first, own, params.route.tokens) : lay_out_dense(first, own)))
    return false;
  second.first_block = second.blocks > 0 ? first.blocks : blocks;
  params.blocks = blocks;  // those with no work hold their SM's place in the chain of launches
  return true;
}

}  // namespace expertly::hopper::skinny
