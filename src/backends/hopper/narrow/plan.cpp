// The limits here were measured on an H200, in single layers and in whole models.
#include "backends/hopper/narrow/plan.h"

#include <algorithm>
#include <cmath>

#include "backends/cuda/card.h"
#include "backends/hopper/gemm.h"
#include "backends/hopper/skinny/params.h"
#include "backends/hopper/tensor_maps.h"
#include "core/cuda_api.h"

namespace expertly::hopper::narrow {
namespace {

int units_of(const Weights& weights) { return ceil_div(weights.rows * weights.parts, kUnitRows); }
int column_blocks_of(const Weights& weights) { return ceil_div(weights.cols, block_cols(weights.format)); }
double mean_tokens(const ExpertsOp& op) { return static_cast<double>(op.pairs()) / op.up.experts; }

// The chance that an expert gets any token.
double share_touched(const ExpertsOp& op) {
  const int experts = max(op.chosen_among, op.up.experts);
  return expected_experts(experts, op.pairs()) / experts;
}

// How a dense product's thread blocks share it.
struct Division {
  int tile_tokens;
  int block_units;  // at most
  int sm_units;     // more, if the blocks take several waves
};

// The narrowest tiles that leave an SM the fewest units.
Division divide(const Weights& weights, int tokens) {
  const int sms = multiprocessor_count();
  const auto with_tiles_of = [&](int tile_tokens) {
    const int token_tiles = weights.experts * ceil_div(tokens, tile_tokens);
    const int block_units = ceil_div(units_of(weights), max(sms / token_tiles, 1));
    return Division{tile_tokens, block_units, block_units * ceil_div(token_tiles, sms)};
  };
  // Every tile of tokens expands the weights again. Above 32 tokens, tiles of 16 pay only if they leave half
  // of the SMs free for the next kernels.
  const bool crowds = expands(weights.format) && tokens > 32 &&
                      weights.experts * ceil_div(tokens, 16) * units_of(weights) > sms / 2;
  return std::ranges::min({with_tiles_of(crowds ? 32 : 16), with_tiles_of(32), with_tiles_of(64)}, {},
                          &Division::sm_units);
}

bool stores_runs(const gpu::Gemm& gemm) {
  const int64_t steps = gemm.weights.rows | gemm.y.stride | gemm.y.expert_stride;
  return gemm.y.dtype == DType::bf16 && steps % 4 == 0 && reinterpret_cast<uintptr_t>(gemm.y.data) % 8 == 0;
}

Outputs outputs_of(const gpu::Gemm& gemm) {
  using Kind = Activation::Kind;
  const Kind kind = gemm.activation.kind;
  if (kind == Kind::identity && gemm.y.dtype == DType::f32) return Outputs::floats;
  if (!stores_runs(gemm)) return Outputs::any;
  return kind == Kind::identity ? Outputs::plain : kind == Kind::swiglu ? Outputs::swiglu : Outputs::any;
}

Problem problem_of(const gpu::Gemm& gemm, bool deep) {
  const Weights& weights = gemm.weights;
  return {map_weights(weights, kUnitRows, stage_blocks(deep)),
          units_of(weights),
          column_blocks_of(weights),
          ceil_div(column_blocks_of(weights), stage_blocks(deep)),
          deep,
          stores_runs(gemm),
          outputs_of(gemm),
          gemm};
}

// Lays a stage out, and takes as many as end within `room` bytes.
void size_ring(RingShape& ring, Format format, int room, int most_stages = kMaxStages) {
  const int blocks = stage_blocks(ring.deep);
  ring.weights_at = ring.tokens * blocks * kBlockBytes;
  ring.scales_at = ring.weights_at + ring.units * blocks * unit_bytes(format);
  ring.stage_bytes = round_up(ring.scales_at + (takes_fp8_tokens(format) ? kScalesBytes : 0), 1024);
  ring.stages = std::min({(room - kRingAt) / ring.stage_bytes, most_stages, kMaxStages});
}

// Cycles in which so many thread blocks may each ask for a stage of weights, and leave memory some room.
int pause_of(const RingShape& ring, Format format, int blocks) {
  constexpr int kBytesPerCycle = 1700;
  return ring.units * stage_blocks(ring.deep) * unit_bytes(format) * min(blocks, multiprocessor_count()) /
         kBytesPerCycle;
}

// Whether one kernel, and one FP8 copy of the tokens, can serve the shared expert too.
bool can_share_the_launch(const MlpOp& shared, const ExpertsOp& experts) {
  return shared.up.format == experts.up.format && shared.down.format == experts.up.format &&
         shared.x == experts.x && !experts.weight_on_input;
}

// At most, with the shared expert's.
int token_tiles_of(const ExpertsOp& op) {
  return op.up.experts + 2 * static_cast<int>(ceil_div(op.pairs(), max_tokens(true)));
}

// A few experts make only a few waves of tasks. Expanding their weights bounds an SM, so it pays to leave a
// warpgroup idle if that fills the last wave.
int expanding_units(const LayerParams& params, int units) {
  const double active = expected_experts(params.experts, params.pairs);
  const auto waves = [&](int each) {
    return std::ceil(active * ceil_div(units, each) / multiprocessor_count());
  };
  const int most = params.ring.units, fewer = most - 1;
  if (params.shared_token_tiles > 0 && waves(most) == 1)
    return fewer;  // the shared expert's tasks add a wave
  return waves(most) <= 3 && waves(fewer) * fewer <= waves(most) * most ? fewer : most;
}

void add_gemm(LayerParams& params, Phase phase, const gpu::Gemm& gemm, bool deep) {
  const Weights& weights = gemm.weights;
  const Problem& problem = params.problems[phase] = problem_of(gemm, deep);
  int units = params.ring.units;
  if (expands(weights.format) && (phase == kUp || phase == kDown))
    units = expanding_units(params, problem.units);
  if (takes_fp8_tokens(weights.format) && phase < kSharedDown)
    units = kScaleBlock * weights.parts / kUnitRows;
  params.task_units[phase] = units;
  params.row_tiles[phase] = ceil_div(problem.units, units);
}

// The first tasks are the shared expert's, which are certain, and then those of the first routed experts.
void guess_tasks(LayerParams& params, const ExpertsOp& op, int blocks) {
  const int shared = params.row_tiles[kSharedUp] * params.shared_token_tiles;
  const int routed = share_touched(op) >= 1.0 / 3 ? params.row_tiles[kUp] * params.experts : 0;
  params.guessed_tasks = std::min({blocks, kMaxGuesses, shared + routed});
  params.guessed_experts = ceil_div(max(params.guessed_tasks - shared, 0), params.row_tiles[kUp]);
}

}  // namespace

bool suits(const LinearOp& op) {
  const Format format = op.weights.format;
  if (op.tokens <= (is_fp8(format)        ? skinny::kMaxBandTokens
                    : is_four_bit(format) ? 8
                                          : 4) ||
      op.tokens > kMaxPairs)
    return false;
  const int units = divide(op.weights, op.tokens).sm_units;
  // The kernels for a few tokens spread a small matrix over more SMs, and stream a tall one as well.
  if (op.tokens <= skinny::kMaxBandTokens) return units <= 2 && units_of(op.weights) >= 32;
  return units <= (is_fp8(format) ? 3 : 2) || op.tokens <= kMaxTokens;
}

bool suits(const ExpertsOp& op) {
  const Format format = op.up.format;
  const int most = is_four_bit(format) ? 56 : is_fp8(format) ? 24 : 32;
  return op.down.format == format && op.tokens > 1 && op.pairs() <= kMaxPairs && mean_tokens(op) <= most;
}

void launch(const gpu::Gemm& dense, Stream stream) {
  const Weights& weights = dense.weights;
  const Format format = weights.format;
  const Division division = divide(weights, dense.tokens);
  const bool transposed = is_fp8(format) && division.tile_tokens == kMaxTokens && weights.experts == 1 &&
                          outputs_of(dense) == Outputs::plain;
  const int rounds = ceil_div(division.block_units, transposed ? kTransposedGroups : max_groups(format));
  RingShape ring{.units = ceil_div(division.block_units, rounds),
                 .tokens = division.tile_tokens,
                 .transposed = transposed};
  ring.deep = ring.tokens <= max_tokens(true) && column_blocks_of(weights) >= 8 &&
              format != Format::mxfp4_fp8 && (expands(format) || ring.units == 1);
  const Problem problem = problem_of(dense, ring.deep);
  size_ring(ring, format, gpu::kMaxSharedBytes, rounds * problem.k_tiles);
  const int row_blocks = ceil_div(problem.units, division.block_units);
  ring.pause = pause_of(ring, format, row_blocks * weights.experts);  // tiles of tokens share their weights
  with_kernel_format(format, [&]<Format kFormat> {
    launch_dense<kFormat>({ring, division.block_units, problem}, row_blocks, stream);
  });
}

LayerPlan::LayerPlan(Carver& scratch, const MoeOp& op, const gpu::QuantizeOp& rounded)
    : experts(scratch, op.experts) {
  experts.combine.rows = nullptr;
  const int counters = kFirstSignal + token_tiles_of(op.experts);
  prepare = {.counters = scratch.take<int>(counters), .counter_count = counters};
  if (rounded.rows > 0) {
    experts.mlp.up.x = {rounded.codes, rounded.cols, rounded.scales};
  } else {
    prepare.quantize = experts.mlp.quantize;
  }
  if (!op.shared || !can_share_the_launch(*op.shared, op.experts)) return;
  shared.emplace(scratch, *op.shared, op.shared->tokens);
  shared->up.x = experts.mlp.up.x;
}

void launch(const LayerPlan& plan, std::optional<int> blocks, Stream stream) {
  const ExpertsOp& op = plan.experts.combine.experts;
  const Format format = op.up.format;
  const bool deep = expands(format) && mean_tokens(op) <= 14;  // deep stages hold half as many tokens
  const int grid = blocks.value_or(multiprocessor_count());
  LayerParams params{.ring = {.units = max_groups(format), .tokens = max_tokens(deep), .deep = deep},
                     .ids = op.ids,
                     .counters = plan.prepare.counters,
                     .pairs = static_cast<int>(op.pairs()),
                     .experts = op.up.experts,
                     .pairs_per_row = op.weight_on_input ? 1 : op.top_k};
  // The shared expert has every token, and each of its tiles expands its weights again.
  const bool shared_deep = deep && op.tokens <= max_tokens(true);
  if (plan.shared) params.shared_token_tiles = ceil_div(op.tokens, max_tokens(shared_deep));
  // Where nearly all the guesses are right, they already keep memory busy.
  if (share_touched(op) < 0.98) params.head_start = {op.up, grid, min(params.pairs, kHeadStartPairs)};
  const auto add_mlp = [&](Phase up, Phase down, const gpu::MlpPlan& mlp, bool is_deep) {
    add_gemm(params, up, mlp.up, is_deep);
    add_gemm(params, down, mlp.down, is_deep);
    params.requantize[up] = mlp.requantize;
  };
  add_mlp(kUp, kDown, plan.experts.mlp, deep);
  if (plan.shared) add_mlp(kSharedUp, kSharedDown, *plan.shared, shared_deep);
  guess_tasks(params, op, grid);
  params.ring.pause = pause_of(params.ring, format, grid);

  // The lists follow the ring, which takes what they leave.
  const auto lay_out_lists = [&](int start) {
    params.counts_at = start;
    params.token_tiles_at = params.counts_at + static_cast<int>(sizeof(int)) * params.experts;
    params.ids_at =
        round_up(params.token_tiles_at + static_cast<int>(sizeof(TokenTile)) * token_tiles_of(op), 16);
    return params.ids_at + static_cast<int>(sizeof(int16_t)) * round_up(params.pairs, kScannedPairs);
  };
  size_ring(params.ring, format, gpu::kMaxSharedBytes - lay_out_lists(0));
  params.end = lay_out_lists(params.ring.end());
  with_kernel_format(format, [&]<Format kFormat> { launch_layer<kFormat>(params, grid, stream); });
}

}  // namespace expertly::hopper::narrow
