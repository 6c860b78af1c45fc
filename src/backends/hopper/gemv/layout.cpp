#include "backends/hopper/gemv/layout.h"

#include <algorithm>

#include "backends/hopper/products.h"

namespace expertly::hopper::gemv {
namespace {

// With `whole_choices`, a block has all the choices of its outputs.
void share_out(Problem& problem, int blocks, bool whole_choices) {
  const Weights& weights = problem.gemm.weights;
  const int choices = problem.gemm.tokens, runs = ceil_div(weights.rows, 8);
  problem.choices = Divisor(choices);
  problem.runs = whole_choices ? ceil_div(runs, blocks) * choices : ceil_div(runs * choices, blocks);
  problem.warps = ceil_div(problem.runs * weights.parts, 2);
  problem.k_tiles = ceil_div(weights.cols, stage_cols(weights.format));
  problem.stages = min(problem.k_tiles, 2);
  problem.input_rows = problem.gemm.x.repeated ? 1 : choices;
  problem.column_blocks = stage_blocks(weights.format);
  problem.half_bytes = half_bytes(weights.format);
  problem.half_pitch = half_pitch(weights.format);
  problem.stage_bytes = problem.warps * 2 * problem.half_pitch;
  problem.tokens = TokenLayout(problem.input_rows, problem.k_tiles * problem.column_blocks);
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
    reach = max(reach, used + (3 - (problem.first_warp + problem.warps - 1) % 4) * phantom);
  }
  for (Problem& problem : problems) {
    problem.tokens.pieces_at = take(problem.tokens.pieces_bytes());
    if (!is_fp8(problem.gemm.weights.format)) continue;
    problem.tokens.scales_at = take(problem.tokens.scales_bytes());
    problem.weight_scales = take(4 * sizeof(float) * problem.k_tiles * problem.warps);
  }
  if (params.kind == Params::Kind::down) {
    params.block_outputs = 8 * (problems[0].runs / problems[0].choices.size());
    params.outputs = take(sizeof(float) * (kMaxChoices + 1) * params.block_outputs);
    params.scratch = take(params.logits ? sizeof(float) * params.route.experts : 0);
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
  for (Problem& problem : problems) problem.early_stages = early_stages(problem.stage_bytes);
  if (params.kind == Params::Kind::up)
    problems[0].early_stages = problems[0].stages;  // its token is already on its way
  return assign_offsets(params, problems);
}

}  // namespace

bool lay_out(Params& params, int blocks) {
  const std::span problems{params.problems, params.problems[1].gemm.tokens > 0 ? 2U : 1U};
  int groups = 0;
  for (Problem& problem : problems) {
    if (!fetches_by_halves(problem.gemm.weights)) return false;
    share_out(problem, blocks, params.kind == Params::Kind::down);
    // The two problems start from opposite ends, which spreads them over the SM's four schedulers.
    problem.first_warp = groups == 0 ? 0 : kWarps - problem.warps;
    groups += ceil_div(problem.warps, 4);
  }
  auto& [routed, shared] = params.problems;
  shared.group_threads = problems.size() > 1 ? 32 * round_up(shared.warps, 4) : 0;
  routed.group_threads = kConsumers - shared.group_threads;
  // A four-bit strip is bound by its warp's instructions, and a wide shared expert's is the longest.
  routed.spares_scheduler = problems.size() > 1 && is_four_bit(routed.gemm.weights.format) &&
                            shared.warps == 1 && shared.k_tiles > routed.k_tiles &&
                            routed.warps <= 3 * (kGroups - 1);
  // Blocks with no runs hold their SM's place. Else the launch after the next could settle beside another
  // kernel's block, and leave shared memory in two halves that are both too small.
  params.blocks = blocks;
  return groups <= kGroups && size_rings(params, problems);
}

}  // namespace expertly::hopper::gemv
