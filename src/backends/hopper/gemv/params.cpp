#include "backends/hopper/gemv/params.h"

#include <algorithm>

#include "core/cuda_api.h"

namespace expertly::hopper::gemv {
namespace {

constexpr int kSpareBytes = 16 * kMaxChoices;  // that the instruction's spare columns read past the inputs

// TMA fetches whole blocks, and pads only four-bit ones.
bool can_fetch(const Problem& problem) {
  const Weights& weights = problem.gemm.weights;
  if (weights.format == Format::mxfp4_fp8) return false;
  return is_four_bit(weights.format) || weights.cols % block_cols(weights.format) == 0;
}

// Divides the strips of so many choices among `blocks`. With `whole_choices`, a block has all those choices
// of its outputs.
void share_out(Problem& problem, int blocks, int choices, bool whole_choices) {
  const Weights& weights = problem.gemm.weights;
  problem.choices = choices;
  problem.strip_outputs = 16 / weights.parts;
  const int strips = ceil_div(weights.rows, problem.strip_outputs);
  problem.strips = whole_choices ? ceil_div(strips, blocks) * choices : ceil_div(strips * choices, blocks);
  problem.k_tiles = ceil_div(weights.cols, stage_cols(weights.format));
  problem.stages = min(problem.k_tiles, 2);
  problem.input_rows = problem.gemm.x.repeated ? 1 : choices;
  problem.input_pitch =
      problem.input_rows == 1 || is_four_bit(weights.format) ? problem.input_rows : kMaxChoices;
  problem.padded_cols = problem.k_tiles * stage_cols(weights.format);
  problem.blocks = stage_blocks(weights.format);
  problem.half_bytes = half_bytes(weights.format);
  problem.half_pitch = half_pitch(weights.format);
  problem.stage_bytes = problem.strips * 2 * problem.half_pitch;
}

// Whether a problem multiplies the BF16 row that the norm left for the first one, and so stages nothing.
bool borrows_inputs(const Params& params, const Problem& problem) {
  return params.norm.weight && &problem != params.problems && !is_fp8(problem.gemm.weights.format);
}

int work_bytes(const Params& params) {
  if (params.logits) return static_cast<int>(sizeof(uint64_t) + sizeof(float)) * kMaxExperts;
  if (!params.norm.weight) return 0;
  return static_cast<int>(sizeof(bf16)) * params.problems[0].padded_cols + (params.apart() ? kSpareBytes : 0);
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
    const int64_t earlier_rings = used;
    if (params.apart()) used = sizeof(Header);  // no thread block has both rings
    used = max<int64_t>(used, problem.first_warp % 4 * phantom);
    problem.ring = take(int64_t{problem.stages} * problem.stage_bytes, 1024);
    reach = max(reach, used + (3 - (problem.first_warp + problem.strips - 1) % 4) * phantom);
    used = max(used, earlier_rings);
  }
  for (Problem& problem : problems) {
    if (borrows_inputs(params, problem)) continue;
    const bool fp8 = is_fp8(problem.gemm.weights.format);
    const int64_t scales = fp8 ? problem.padded_cols / kScaleBlock : 0;
    problem.inputs =
        take(int64_t{problem.input_pitch} * problem.padded_cols * (fp8 ? 1 : 2) + kSpareBytes, 128);
    problem.input_scales = take(scales * problem.input_rows * int64_t{sizeof(float)});
    problem.weight_scales = take(scales * problem.strips * 2 * int64_t{sizeof(float)});
  }
  params.work = take(work_bytes(params));
  if (Problem& second = problems.back(); borrows_inputs(params, second)) {
    second.inputs = is_fp8(problems[0].gemm.weights.format) ? params.work : problems[0].inputs;
    second.input_rows = 0;
  }
  return max(used, reach) <= kFollowingBytes;
}

// Divides shared memory among the problems' rings. False if they do not fit.
bool size_rings(Params& params, std::span<Problem> problems) {
  if (!assign_offsets(params, problems)) return false;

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
  for (Problem& problem : problems) {
    const int stage_bytes = params.apart() ? problem.stage_bytes
                                           : params.problems[0].stage_bytes + params.problems[1].stage_bytes;
    problem.early_stages = std::clamp((kEarlyBytes + stage_bytes / 2) / stage_bytes, 1, problem.stages);
    problem.overlaps = problem.stages >= 4 && params.kind == Params::Kind::dense;
  }
  if (params.kind == Params::Kind::up)
    problems[0].early_stages = problems[0].stages;  // its token is already on its way
  return assign_offsets(params, problems);
}

std::span<Problem> problems_of(Params& params) {
  return {params.problems, params.problems[1].gemm.tokens > 0 ? 2U : 1U};
}

// Two dense products: the second takes the SMs that the first leaves over, and the first leaves so many that
// the second does not finish last.
bool lay_out_pair(Params& params) {
  auto& [first, second] = params.problems;
  if (!can_fetch(first) || !can_fetch(second)) return false;
  const auto block_bytes = [](const Problem& problem) { return problem.k_tiles * problem.stage_bytes; };
  // A following pair leaves half of the SMs to the launch after it, which then starts beside the leading one.
  params.blocks = multiprocessor_count() / (params.leads ? 1 : 2);
  for (int blocks = params.blocks - 1; blocks > 0; blocks = second.first_block - 1) {
    share_out(first, blocks, 1, true);
    if (first.strips > 4 * kGroups) break;
    second.first_block = ceil_div(first.gemm.weights.rows, first.strips * first.strip_outputs);
    share_out(second, params.blocks - second.first_block, 1, true);
    if (second.strips > 4 * kGroups || block_bytes(second) > block_bytes(first)) continue;
    // The norm's result is BF16 in `work` only if the first product rounds it to FP8, and is padded for that
    // product.
    const bool rounds_alone = is_fp8(second.gemm.weights.format) && !is_fp8(first.gemm.weights.format);
    if (params.norm.weight && (rounds_alone || second.padded_cols > first.padded_cols)) break;
    return size_rings(params, params.problems);
  }
  return false;
}

bool lay_out_over(Params& params, int blocks) {
  const std::span problems = problems_of(params);
  int groups = 0;
  for (Problem& problem : problems) {
    if (!can_fetch(problem) || problem.gemm.tokens > kMaxChoices) return false;
    share_out(problem, blocks, problem.gemm.tokens, params.kind == Params::Kind::down);
    // The two problems start from opposite ends, which spreads them over the SM's four schedulers.
    problem.first_warp = groups == 0 ? 0 : 4 * kGroups - problem.strips;
    groups += ceil_div(problem.strips, 4);
  }
  // Blocks with no strips hold their SM's place. Else the launch after the next could settle beside another
  // kernel's block, and leave shared memory in two halves that are both too small.
  const Problem& first = problems.front();
  const bool router = params.kind == Params::Kind::dense && !params.leads;
  params.blocks = router ? ceil_div(first.gemm.weights.rows, first.strips * first.strip_outputs) : blocks;
  return groups <= kGroups && size_rings(params, problems);
}

}  // namespace

bool lay_out(Params& params) {
  if (params.kind == Params::Kind::dense && problems_of(params).size() == 2) return lay_out_pair(params);
  if (lay_out_over(params, multiprocessor_count())) return true;
  // Two blocks of `down` fit on an SM, so it may have a block for each strip of outputs.
  const int strips = ceil_div(params.problems[0].gemm.weights.rows, 16);
  return params.kind == Params::Kind::down && strips <= 2 * multiprocessor_count() &&
         lay_out_over(params, strips);
}

}  // namespace expertly::hopper::gemv
