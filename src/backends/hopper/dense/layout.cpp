#include "backends/hopper/dense/layout.h"

#include <algorithm>
#include <bit>

#include "backends/hopper/products.h"

namespace expertly::hopper::dense {
namespace {

constexpr int kMaxStrips = 16;            // of a thread block; the skinny GEMM suits longer streams
constexpr int kMinStages = 3;             // two in use, and one on its way
constexpr int kPartialsBytes = 16 << 10;  // more would take too much from the ring

int strip_bytes(const Problem& problem) { return 2 * problem.half_pitch; }
int block_bytes(const Problem& problem) {
  return problem.shares[0].strips * problem.k_tiles.size() * 2 * half_pitch(problem.gemm.weights.format);
}

// The largest of the fewest even parts, of at most `most` each.
int even_part(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

// Makes a ring in the first `room` bytes. False if that is too little.
bool size_ring(const Problem& problem, Share& share, int room) {
  const Format format = problem.ring_format;
  const int strip = strip_bytes(problem);
  if (is_fp8(format)) {
    share.stage_strips = 1;
  } else if (problem.expands()) {
    share.round_strips = share.stage_strips = share.strips;
  } else {
    // A stage that streams must leave room for three more.
    const bool resident = share.strips * problem.k_tiles.size() * strip <= room;
    const int most = resident ? kWarps : std::clamp(room / (4 * strip), 1, kWarps);
    share.round_strips = share.stage_strips = even_part(share.strips, most);
  }
  share.stage_bytes = share.stage_strips * strip;
  if (format == Format::bf16) {  // wgmma also reads where a warpgroup's idle warps would have their strips
    room = min(room, kFollowingBytes - (round_up(share.stage_strips, 4) - share.stage_strips) * strip);
  }
  const int all_stages = ceil_div(share.strips, share.stage_strips) * problem.k_tiles.size();
  const int stages = std::min({room / share.stage_bytes, all_stages, kMaxStages});
  if (stages < min(kMinStages, all_stages)) return false;
  share.stages = Divisor(stages);
  share.is_resident = stages == all_stages;
  share.early_stages = early_stages(share.stage_bytes);
  return true;
}

bool assign_memory(Problem& problem, Format ring_format) {
  problem.ring_format = ring_format;
  problem.half_bytes = half_bytes(ring_format);
  problem.half_pitch = half_pitch(ring_format);
  int start = kHeaderAt;
  const auto take = [&](int bytes) { return start = (start - bytes) / 16 * 16; };
  const int k_tiles = problem.k_tiles.size(), strips = problem.shares[0].strips;
  if (!is_fp8(ring_format)) {
    problem.tokens.pieces_at = take(problem.tokens.pieces_bytes());
  } else {
    const int tokens = problem.tokens.columns =
        static_cast<int>(std::bit_ceil(max<uint32_t>(problem.block_tokens, 2)));
    problem.tokens.scales_at = take(problem.tokens.scales_bytes());
    problem.weight_scales = take(32 * k_tiles * strips);
    problem.tokens.pieces_at = start =
        (start - 16 * problem.tokens.pieces.size() * tokens) / 1024 * 1024;  // for the swizzle
    // If the ring holds all the weights, each stage's sums take its place.
    const int most = kConsumers / (8 * tokens);
    const bool in_place = block_bytes(problem) <= start && strips <= most;
    problem.partials_pitch = in_place ? strip_bytes(problem) / 4 : 8 * 8 * tokens;
    const int each = 4 * k_tiles * problem.partials_pitch;
    const int round_strips =
        in_place ? strips : even_part(strips, std::clamp(kPartialsBytes / each, 1, most));
    problem.partials = in_place ? 0 : take(round_strips * each);
    for (Share& share : problem.shares) share.round_strips = round_strips;
  }
  return std::ranges::all_of(problem.shares, [&](Share& share) { return size_ring(problem, share, start); });
}

bool lay_out(Problem& problem, int blocks) {
  const Weights& weights = problem.gemm.weights;
  const int tokens = problem.gemm.tokens;
  const int strips = ceil_div(weights.rows, 16 / weights.parts);
  if (problem.gemm.y.expert_stride == 0) problem.head_strips = Divisor(strips);
  // SMs that would have no strip take some of the tokens. They read the same weights, which L2 serves.
  problem.block_tokens = even_part(tokens, min(ceil_div(tokens, max(blocks / strips, 1)), kMaxTokens));
  const int token_blocks = ceil_div(tokens, problem.block_tokens);
  int row_blocks = min(blocks / token_blocks, strips);
  const int heads = strips / problem.head_strips.size();
  while (heads > 1 && row_blocks > 0 && (row_blocks % heads != 0 || strips % row_blocks != 0)) --row_blocks;
  // Reading the weights more than once pays only for a small matrix.
  const int most = token_blocks == 1 ? kMaxStrips : heads > 1 ? kMaxStrips / 2 : 2;
  if (!fetches_by_halves(weights) || strips > row_blocks * most) return false;
  problem.blocks = row_blocks * token_blocks;
  problem.row_blocks = Divisor(row_blocks);
  problem.long_shares = strips % row_blocks;
  problem.shares[0].strips = ceil_div(strips, row_blocks);
  problem.shares[1].strips = strips / row_blocks;
  problem.k_tiles = Divisor(ceil_div(weights.cols, tile_cols(weights.format)));
  const int line_rows = is_four_bit(weights.format) ? Atom::kRows : 1;
  problem.strip_lines = 16 / weights.parts / line_rows;
  problem.second_half = (weights.parts > 1 ? weights.rows : 8) / line_rows;
  problem.tokens = TokenLayout(problem.block_tokens, problem.k_tiles.size() * kTileBlocks);
  problem.line_bytes = static_cast<int>(weights.bytes_of_rows(1));
  problem.last_line = ceil_div(weights.rows, line_rows) * weights.parts - 1;
  const bool has_spare_warps = is_four_bit(weights.format) && problem.shares[0].strips <= 4;
  return (has_spare_warps && assign_memory(problem, Format::bf16)) || assign_memory(problem, weights.format);
}

}  // namespace

bool lay_out(Params& params, int blocks) {
  auto& [first, second] = params.problems;
  params.blocks = second.first_block = blocks;
  if (second.gemm.tokens == 0) return lay_out(first, blocks);
  // The second product takes the fewest blocks with which it does not finish last. A small one is often in
  // BF16, whose chain of sums is slower than its bytes.
  for (int count = 1; count < blocks; ++count) {
    if (!lay_out(second, count) || !lay_out(first, blocks - count)) continue;
    second.first_block = first.blocks;
    const int margin = 4 * count < blocks ? 2 : 1;
    if (margin * block_bytes(second) <= block_bytes(first) || second.shares[0].strips == 1) return true;
  }
  return false;
}

}  // namespace expertly::hopper::dense
