#include "backends/hopper/gemv/params.h"

#include <algorithm>

#include "core/cuda_api.h"

namespace expertly::hopper::gemv {
namespace {

// TMA fetches whole blocks, and pads only four-bit ones.
bool has_whole_blocks(const Weights& weights) {
  return is_four_bit(weights.format) || weights.cols % block_cols(weights.format) == 0;
}

// Divides a problem's strips among `blocks`. With `whole_choices`, a block has all the choices of its
// outputs.
void share_out(Problem& problem, int blocks, bool whole_choices) {
  const Weights& weights = problem.gemm.weights;
  const int choices = problem.gemm.tokens;
  problem.strip_outputs = 16 / weights.parts;
  const int strips = ceil_div(weights.rows, problem.strip_outputs);
  problem.strips = whole_choices ? ceil_div(strips, blocks) * choices : ceil_div(strips * choices, blocks);
  problem.k_tiles = ceil_div(weights.cols, stage_cols(weights.format));
  problem.stages = min(problem.k_tiles, 2);
  problem.input_rows = problem.gemm.x.repeated ? 1 : choices;
  problem.input_pitch =
      problem.input_rows == 1 || is_four_bit(weights.format) ? problem.input_rows : kMaxTopK;
  problem.padded_cols = problem.k_tiles * stage_cols(weights.format);
  problem.blocks = stage_blocks(weights.format);
  problem.half_bytes = half_bytes(weights.format);
  problem.half_pitch = half_pitch(weights.format);
  problem.stage_bytes = problem.strips * 2 * problem.half_pitch;
}

int work_bytes(const Params& params) {
  if (params.logits) return static_cast<int>(sizeof(uint64_t) + sizeof(float)) * kMaxExperts;
  return params.norm.weight ? static_cast<int>(sizeof(bf16)) * params.problems[0].padded_cols : 0;
}

// Gives every buffer its offset in shared memory. False if they do not fit.
bool assign_offsets(Params& params, std::span<Problem> problems) {
  int64_t used = sizeof(Header);
  int64_t reach = 0;
  const auto take = [&](int64_t bytes, int alignment = 16) {
    used = round_up(used, int64_t{alignment}) + bytes;
    return static_cast<int>(used - bytes);
  };
  for (Problem& problem : problems) {
    // wgmma also reads where a warpgroup's idle warps would have their strips.
    const int phantom = is_four_bit(problem.gemm.weights.format) ? 0 : 2 * problem.half_pitch;
    used = max<int64_t>(used, problem.first_warp % 4 * phantom);
    problem.ring = take(int64_t{problem.stages} * problem.stage_bytes, 1024);
    reach = max(reach, used + (3 - (problem.first_warp + problem.strips - 1) % 4) * phantom);
  }
  for (Problem& problem : problems) {
    const bool fp8 = is_fp8(problem.gemm.weights.format);
    const int64_t scales = fp8 ? problem.padded_cols / kScaleBlock : 0;
    problem.inputs =
        take(int64_t{problem.input_pitch} * problem.padded_cols * (fp8 ? 1 : 2) + 16 * kMaxTopK, 128);
    problem.input_scales = take(scales * problem.input_rows * int64_t{sizeof(float)});
    problem.weight_scales = take(scales * problem.strips * 2 * int64_t{sizeof(float)});
  }
  params.work = take(work_bytes(params));
  return max(used, reach) <= kFollowingBytes;
}

}  // namespace

bool lay_out(Params& params) {
  const std::span problems(params.problems, params.problems[1].gemm.tokens > 0 ? 2 : 1);
  int groups = 0;
  for (Problem& problem : problems) {
    const Weights& weights = problem.gemm.weights;
    if (weights.format == Format::mxfp4_fp8 || !has_whole_blocks(weights) || problem.gemm.tokens > kMaxTopK)
      return false;
    share_out(problem, multiprocessor_count(), params.kind == Params::Kind::down);
    // The two problems start from opposite ends, which spreads them over the SM's four schedulers.
    problem.first_warp = groups == 0 ? 0 : 4 * kGroups - problem.strips;
    groups += ceil_div(problem.strips, 4);
  }
  if (groups > kGroups || !assign_offsets(params, problems)) return false;

  // Spare shared memory deepens the rings, first the one that holds the smallest share of its strips.
  for (bool grown = true; grown;) {
    const auto held = [](const Problem& problem) {
      return static_cast<double>(problem.stages) / problem.k_tiles;
    };
    const size_t shallowest = std::ranges::min_element(problems, {}, held) - problems.begin();
    grown = false;
    for (size_t i = 0; i < problems.size() && !grown; ++i) {
      Problem& problem = problems[(shallowest + i) % problems.size()];
      if (problem.stages == min(problem.k_tiles, kMaxStages)) continue;
      ++problem.stages;
      grown = assign_offsets(params, problems);
      problem.stages -= grown ? 0 : 1;
    }
  }
  constexpr int kEarlyBytes = 24 << 10;  // about what an SM reads in the time of one load
  const int stage_bytes = params.problems[0].stage_bytes + params.problems[1].stage_bytes;
  for (Problem& problem : problems) {
    problem.early_stages = std::clamp((kEarlyBytes + stage_bytes / 2) / stage_bytes, 1, problem.stages);
    problem.overlaps = problem.stages >= 4 && params.kind == Params::Kind::dense;
  }
  if (params.kind == Params::Kind::up)
    problems[0].early_stages = problems[0].stages;  // its token is already on its way
  return assign_offsets(params, problems);
}

}  // namespace expertly::hopper::gemv
