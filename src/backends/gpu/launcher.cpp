#include "backends/gpu/launcher.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cuda/kernels.h"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/sparse.h"
#include "backends/gpu/few_tokens.h"
#include "backends/hopper/attention.h"
#include "backends/hopper/gemm.h"
#include "backends/hopper/narrow/plan.h"
#include "backends/hopper/prepare.h"
#include "backends/hopper/products.h"
#include "backends/hopper/select_scores.h"
#include "backends/hopper/skinny/params.h"
#include "backends/hopper/sparse_attention.h"
#include "backends/hopper/tensor_maps.h"
#include "backends/mega/plan.h"
#include "core/check.h"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

using Instructions = std::span<const Instruction>;

template <class T>
const T* op_at(Instructions list, size_t index) {
  return index < list.size() ? std::get_if<T>(&list[index].op) : nullptr;
}

// Whether mega's ring, and its one quantised copy of the tokens, can serve the shared expert too.
bool fits_beside(const MlpOp& shared, const ExpertsOp& experts) {
  const Format format = shared.up.format;
  const bool same_tokens = shared.x == experts.x && !experts.weight_on_input;
  return shared.down.format == format &&
         (format == Format::bf16 ||
          (format == experts.up.format && (same_tokens || !takes_fp8_tokens(format))));
}

// The fused decode kernel reads old entries before its predecessors have finished. A Job or a HostOp ends
// that overlap, so a cache must not have been written since the last of those. Groups share arrays, but never
// pages.
bool was_just_written(const RopeOp& op, Instructions before) {
  for (size_t i = before.size(); i-- > 0;) {
    if (op_at<Job>(before, i) || op_at<HostOp>(before, i)) break;
    if (const auto* rope = op_at<RopeOp>(before, i);
        rope && rope->cache.data == op.cache.data && rope->batch.page_starts == op.batch.page_starts)
      return true;
  }
  return false;
}

// Whether `next` would round exactly these rows to FP8.
bool rounds(const LinearOp* next, const bf16* x, int64_t stride, int tokens, int width) {
  return next && is_fp8(next->weights.format) && next->x == x && !next->x_rows && next->x_step == 0 &&
         next->tokens == tokens && next->x_stride == stride && next->weights.cols == width;
}

QuantizeOp rounding_into(std::byte* memory, const LinearOp& op) {
  auto* codes = reinterpret_cast<uint8_t*>(memory);
  return {op.x,
          op.x_stride,
          nullptr,
          op.tokens,
          op.weights.cols,
          codes,
          reinterpret_cast<float*>(codes + int64_t{op.tokens} * op.weights.cols)};
}

// The FP8 copy of a mixer's y that the next product would otherwise make, in y's own memory. It has no rows
// if there is none.
QuantizeOp rounding_in_place(bf16* y, int tokens, int width, const LinearOp* next) {
  if (!rounds(next, y, width, tokens, width)) return {};
  return rounding_into(reinterpret_cast<std::byte*>(y), *next);
}

bool only_gates(const AttentionOp& op, const GateOp& gate) {
  return gate.norm == GateOp::Norm::none && !gate.weight && gate.y == op.y &&
         gate.tokens == op.batch.tokens && gate.heads == op.heads && gate.width == op.value_width;
}

// The FP8 copy of a norm's result that the next product would otherwise make. It has no rows if there is
// none.
QuantizeOp rounding_for(const NormOp& norm, const LinearOp* next) {
  if (!norm.spare || !rounds(next, norm.y, norm.y_stride, norm.tokens, norm.width)) return {};
  return rounding_into(norm.spare, *next);
}

// The same for the experts of the next block.
QuantizeOp rounding_for(const NormOp& norm, const MoeOp* next) {
  if (!next || next->peers || next->experts.weight_on_input) return {};
  const LinearOp up = product(next->experts.up, next->experts.tokens, next->experts.x, nullptr);
  return rounding_for(norm, &up);
}

// What the kernel that sums the experts can do of the instructions after them. Other tokens' sums may still
// be reading the block's buffers then, so a norm must write where the block's own input or output was.
FinishOp finish_with(const ExpertsOp& experts, Instructions after) {
  const auto* norm = op_at<NormOp>(after, 0);
  const int width = experts.down.rows;
  if (!norm || norm->x != experts.y || (norm->y != experts.x && norm->y != experts.y) || norm->token_ids ||
      norm->tokens != experts.tokens || norm->width != width || norm->x_stride != width ||
      norm->y_stride != width || width > FinishOp::kBlockColumns)
    return {};
  return {.norm = *norm, .rounded = rounding_for(*norm, op_at<LinearOp>(after, 1))};
}

// Gathering its tokens takes a large tile about 7% more cycles than TMA does. Copying them first costs less,
// if many tiles read each.
bool is_worth_spreading(const ExpertsPlan& plan) {
  constexpr int kManyRows = 8192;
  const Weights& up = plan.mlp.up.weights;
  return plan.mlp.tiling.id == static_cast<int>(hopper::Form::large) && up.rows >= kManyRows &&
         plan.sort.pairs >= hopper::kBoxTokens * up.experts && up.cols <= plan.mlp.down.weights.rows;
}

// Chunks round differently from decoding.
bool takes_chunks(const RecurrentOp& op) {
  return op.decoding < op.sequence_count && !op.batch_invariant && has_chunked_kernel(op);
}

// A function named try_ launches nothing if it returns false or 0.
class Launcher {
 public:
  Launcher(const Kernels& kernels, Stream stream)
      : kernels_(kernels), stream_(stream), few_(kernels, stream) {}

  void run(Instructions list) const {
    for (size_t i = 0; i < list.size();) {
      size_t fused = try_norm(list.subspan(i));
      if (fused == 0) fused = try_recurrence_and_gate(list.subspan(i));
      if (fused == 0) fused = try_products(list.subspan(i));
      if (fused == 0) fused = try_moe(list.subspan(i));
      if (fused == 0) fused = try_rope_and_attention(list.subspan(i), list.first(i));
      if (fused == 0) fused = try_prompts_and_product(list.subspan(i));
      if (fused == 0) fused = try_choice_and_attention(list.subspan(i));
      if (fused == 0) fused = try_replays(list.subspan(i));
      if (fused == 0) std::visit([&](const auto& op) { run(op, list[i].scratch); }, list[i].op);
      i += max<size_t>(fused, 1);
    }
  }

 private:
  // ---- Neighbours in one kernel. Each returns how many instructions it took.

  size_t try_norm(Instructions list) const {
    const auto* norm = op_at<NormOp>(list, 0);
    if (!norm) return 0;
    const Instructions after = list.subspan(1);
    const auto* first = op_at<LinearOp>(after, 0);
    if (const size_t fused =
            first ? few_.try_products(*first, op_at<LinearOp>(after, 1), norm) : try_moe(after, norm))
      return 1 + fused;
    const QuantizeOp rounded =
        first ? rounding_for(*norm, first) : rounding_for(*norm, op_at<MoeOp>(after, 0));
    normalize(*norm, rounded, stream_);
    return 1 + (first ? try_products(after, rounded) : try_moe(after, nullptr, rounded));
  }

  // `rounded`, if it has rows, is an FP8 copy of the first product's x.
  size_t try_products(Instructions list, const QuantizeOp& rounded = {}) const {
    const auto* first = op_at<LinearOp>(list, 0);
    if (!first) return 0;
    const auto* second = op_at<LinearOp>(list, 1);
    const bool may_pair = second && first->tokens <= hopper::skinny::kMaxBandTokens &&
                          hopper::can_share_a_launch(*first, second);
    if (may_pair || !is_narrow(*first)) {
      if (const size_t fused = few_.try_products(*first, second, nullptr, rounded)) return fused;
    }
    tiled(*first, list[0].scratch, rounded);
    return 1;
  }

  // A MoE block, and what its sum can take along. If given, `norm` must be fused in front. `rounded`, if it
  // has rows, is an FP8 copy of the experts' x.
  size_t try_moe(Instructions list, const NormOp* norm = nullptr, const QuantizeOp& rounded = {}) const {
    const auto* op = op_at<MoeOp>(list, 0);
    if (!op) return 0;
    const FinishOp finish = finish_with(op->experts, list.subspan(1));
    const auto taken = [&] {
      return finish.norm.weight ? 2 + try_products(list.subspan(2), finish.rounded) : 1;
    };
    std::byte* memory = list[0].scratch;
    if (few_.try_gemv(*op, memory, norm)) return 1;
    if (few_.try_skinny(*op, memory, norm, finish) || try_narrow(*op, memory, norm, rounded, finish))
      return taken();
    if (norm) return 0;
    if (try_mega(*op, memory)) return 1;
    if (op->route) run(*op->route, memory);
    if (op->shared) run(*op->shared, memory);
    return experts(op->experts, memory, finish, rounded) ? taken() : 1;
  }

  size_t try_rope_and_attention(Instructions list, Instructions before) const {
    const auto* rope = op_at<RopeOp>(list, 0);
    const auto* attention = op_at<AttentionOp>(list, 1);
    if (!rope || !attention || attention->queries != rope->queries || attention->batch.verifies ||
        attention->batch.tokens != rope->batch.tokens)
      return 0;
    RopeAttentionOp op{*rope, *attention};
    if (!fuses(op) || was_just_written(*rope, before)) return 0;
    if (const auto* linear = op_at<LinearOp>(list, 2);
        linear && linear->x_step > 0 && linear->x == attention->y)
      op.projection = *linear;
    if (const auto* gate = op_at<GateOp>(list, 2); gate && only_gates(*attention, *gate)) op.gate = *gate;
    const QuantizeOp rounded =
        rounding_in_place(attention->y, attention->batch.tokens, attention->heads * attention->value_width,
                          op_at<LinearOp>(list, op.gate ? 3 : 2));
    const FusedAfter after = rotate_and_attend(op, rounded, {stream_, list[1].scratch});
    const size_t fused = after.projection_or_gate ? 3 : 2;
    return fused + (after.rounded ? try_products(list.subspan(fused), rounded) : 0);
  }

  // Prefill attention writes the product's FP8 input in place of its own rows of y, which have room for the
  // decoding tokens' too if those are few. So the product must be the only reader of y.
  size_t try_prompts_and_product(Instructions list) const {
    const auto* op = op_at<AttentionOp>(list, 0);
    if (!op || op->batch.tokens <= hopper::skinny::kMaxBandTokens ||
        3 * op->batch.decoding > op->batch.tokens || op->value_width % kScaleBlock != 0 ||
        !has_wgmma_prompts(*op))
      return 0;
    const int width = op->heads * op->value_width;
    const auto* next = op_at<LinearOp>(list, 1);
    if (!rounds(next, op->y, width, op->batch.tokens, width)) return 0;
    const QuantizeOp rounded =
        rounding_into(reinterpret_cast<std::byte*>(op->y + int64_t{op->batch.decoding} * width), *next);
    run(*op, list[0].scratch, rounded);
    QuantizeOp decoded = rounded;
    decoded.rows = op->batch.decoding;
    quantize_rows(decoded, stream_);
    return 1 + try_products(list.subspan(1), rounded);
  }

  size_t try_choice_and_attention(Instructions list) const {
    const auto* choice = op_at<SelectOp>(list, 0);
    const auto* attention = op_at<SparseAttentionOp>(list, 1);
    if (!choice || !attention || !choice->keys.batch.decodes() || !kernels_.hopper ||
        !hopper::has_sparse_kernel(*attention))
      return 0;
    select(*choice, hopper::score_blocks, true, list[0].scratch, stream_);
    hopper::attend_sparsely(*attention, true, list[1].scratch, stream_);
    return 2;
  }

  size_t try_replays(Instructions list) const {
    for (size_t count = 0;; ++count) {
      const auto* recurrent = op_at<RecurrentOp>(list, count);
      if (!recurrent || !recurrent->replays()) return count;
      replay(*recurrent, count == 0, stream_);
    }
  }

  // Before them may come the products that widen their gates and time steps, whose only readers they must be.
  // Likewise a product after the gate must be the only reader of y.
  size_t try_recurrence_and_gate(Instructions list) const {
    size_t products = 0;
    while (products < 2 && op_at<LinearOp>(list, products)) ++products;
    const auto* recurrent = op_at<RecurrentOp>(list, products);
    const auto* gate = op_at<GateOp>(list, products + 1);
    if (!recurrent || !gate || takes_chunks(*recurrent) || !can_gate(*recurrent, *gate)) return 0;
    Widenings widenings;
    if (products > 0) {
      widenings.time_step =
          Widening::of(*op_at<LinearOp>(list, products - 1), recurrent->time_step, *recurrent);
      if (!widenings.time_step.weights) return 0;
    }
    if (products > 1) {
      widenings.gate = Widening::of(*op_at<LinearOp>(list, 0), gate->gate, *recurrent);
      if (!widenings.gate.weights) return 0;
    }
    const size_t fused = products + 2;
    const QuantizeOp rounded = can_round(*recurrent)
                                   ? rounding_in_place(gate->y, gate->tokens, gate->heads * gate->width,
                                                       op_at<LinearOp>(list, fused))
                                   : QuantizeOp{};
    recur(*recurrent, recurrent->sequence_count, gate, stream_, widenings, rounded);
    return fused + (rounded.rows > 0 ? try_products(list.subspan(fused), rounded) : 0);
  }

  // ---- One operation

  void run(const LinearOp& op, std::byte* memory) const {
    if (is_narrow(op) || few_.try_products(op, nullptr) == 0) tiled(op, memory);
  }

  void run(const MlpOp& op, std::byte* memory) const {
    if (op.tokens == 0) return;
    if ((op.tokens <= hopper::skinny::kMaxBandTokens && kernels_.gemv) ||
        is_narrow(product(op.up, op.tokens, op.x, nullptr)))
      return run(parts_of(op, memory).instructions());
    Carver scratch(memory);
    gemms(MlpPlan(scratch, op, op.tokens, tiling(std::array{op.up, op.down}, op.tokens, false)));
  }

  void run(const RouteOp& op, std::byte* memory) const {
    Carver scratch(memory);
    const LinearOp product = router_product(op, scratch);
    few_.try_router(product, nullptr, scratch.rest());
    choose(op, static_cast<const float*>(product.y));
  }

  // Chooses the experts, and does the rest of `prepare` meanwhile.
  void choose(const RouteOp& op, const float* logits, hopper::PrepareOp prepare = {}) const {
    if (kernels_.gemv && hopper::can_choose(op)) {
      prepare.route = op;
      prepare.logits = logits;
    } else {
      choose_experts(op, logits, stream_);
    }
    if (prepare.logits || prepare.counters) hopper::prepare_experts(prepare, stream_);
  }

  void run(const ExpertsOp& op, std::byte* memory) const { experts(op, memory, {}); }

  void run(const MoeOp& op, std::byte* memory) const { run(parts_of(op, memory).instructions()); }

  bool has_wgmma_prompts(const AttentionOp& op) const {
    return takes_wgmma(kernels_, op) &&
           (!op.cache.is_fp8() || op.batch.prompt_pages <= DecodePromptPages::most_pages(op.cache));
  }

  void run(const AttentionOp& op, std::byte* scratch, const QuantizeOp& rounded = {}) const {
    attend_decoding(op, {stream_, scratch});
    if (op.batch.decodes()) return;
    if (!has_wgmma_prompts(op)) return attend_prompts(op, stream_);
    if (!op.cache.is_fp8()) return hopper::attend_prompts(op, {stream_, scratch}, rounded);
    Carver memory(scratch);
    const DecodePromptPages decode(memory, op, op.batch.prompt_pages);
    run_job(decode, stream_);
    hopper::attend_prompts(decode.over_copy(op), {stream_, memory.rest()}, rounded);
  }

  void run(const ExpandedAttentionOp& op, std::byte* scratch) const {
    const std::string reason = GpuBackend(kernels_).why_not(op);
    EX_CHECK(reason.empty(), "the {} backend cannot run this attention: {}", kernels_.name, reason);
    hopper::attend_prompts(op, {stream_, scratch});
  }

  void run(const SelectOp& op, std::byte* scratch) const {
    select(op, kernels_.hopper ? hopper::score_blocks : score_blocks, false, scratch, stream_);
  }

  void run(const SparseAttentionOp& op, std::byte* scratch) const {
    if (kernels_.hopper && hopper::has_sparse_kernel(op))
      return hopper::attend_sparsely(op, false, scratch, stream_);
    attend_sparsely(op, scratch, stream_);
  }

  void run(const RecurrentOp& op, std::byte* scratch) const {
    recur(op, takes_chunks(op) ? op.decoding : op.sequence_count, nullptr, stream_);
    if (takes_chunks(op)) recur_by_chunks(op, scratch, stream_);
  }

  void run(const HeadsOp& op, std::byte* /*scratch*/) const { transform_heads(op, stream_); }
  void run(const PoolOp& op, std::byte* /*scratch*/) const { pool(op, stream_); }
  void run(const GateOp& op, std::byte* /*scratch*/) const { gate(op, stream_); }
  void run(const NormOp& op, std::byte* /*scratch*/) const { normalize(op, {}, stream_); }
  void run(const RopeOp& op, std::byte* scratch) const { rotate(op, {stream_, scratch}); }
  void run(const SampleOp& op, std::byte* /*scratch*/) const { sample(op, stream_); }
  void run(const RowOp& op, std::byte* /*scratch*/) const { run_rows(op, stream_); }
  void run(const Job& job, std::byte* /*scratch*/) const { run_job(job, stream_); }
  void run(const HostOp& op, std::byte* /*scratch*/) const { op.enqueue(stream_); }

  // Returns whether it ended with `finish`.
  bool experts(const ExpertsOp& op, std::byte* memory, FinishOp finish,
               const QuantizeOp& rounded = {}) const {
    const MoeOp alone{.experts = op};
    if (op.tokens == 0 || few_.try_gemv(alone, memory, nullptr)) return false;
    if (few_.try_skinny(alone, memory, nullptr, finish) ||
        try_narrow(alone, memory, nullptr, rounded, finish))
      return true;
    if (try_mega(alone, memory)) return false;
    Carver scratch(memory);
    ExpertsPlan plan(scratch, op, tiling(std::array{op.up, op.down}, static_cast<int>(op.pairs()), true));
    if (rounded.rows > 0) {
      plan.mlp.up.x.data = rounded.codes;
      plan.mlp.up.x.scales = rounded.scales;
      plan.mlp.quantize.rows = 0;
    }
    run_job(plan.weigh, stream_);
    if (plan.sort.pairs > 0) sort_by_expert(plan.sort, std::exchange(plan.mlp.quantize, {}), stream_);
    if (kernels_.hopper && is_worth_spreading(plan)) spread_tokens(plan);
    gemms(plan.mlp);
    finish.combine = plan.combine;
    finish_experts(finish, stream_);
    return true;
  }

  // The copies lie where the second GEMM will put its outputs.
  void spread_tokens(ExpertsPlan& plan) const {
    Gemm& up = plan.mlp.up;
    const bool fp8 = takes_fp8_tokens(up.weights.format);
    const int row_bytes = up.weights.cols * (fp8 ? 1 : 2);
    auto* rows = static_cast<std::byte*>(plan.mlp.down.y.data);
    auto* scales = fp8 ? reinterpret_cast<float*>(rows + int64_t{up.tokens} * row_bytes) : nullptr;
    spread_rows(plan.sort,
                {up.x.data, rows, row_bytes / 16, up.x.scales, scales,
                 fp8 ? ceil_div(up.weights.cols, kScaleBlock) : 0},
                stream_);
    up.x = {rows, up.weights.cols, scales};
  }

  // ---- The narrow GEMM

  bool is_narrow(const LinearOp& op) const { return kernels_.gemv && hopper::narrow::suits(op); }

  bool try_narrow(const MoeOp& op, std::byte* memory, const NormOp* norm, const QuantizeOp& rounded,
                  FinishOp finish) const {
    if (!kernels_.gemv || kernels_.mega == Kernels::Mega::always || !hopper::narrow::suits(op.experts))
      return false;
    Carver scratch(memory);
    const hopper::narrow::LayerPlan plan(scratch, op, rounded);
    // Weighted inputs are rounded only once the experts are chosen.
    const bool together = op.route && !op.experts.weight_on_input;
    if (norm && !op.route) return false;
    if (op.route) {
      const LinearOp router = router_product(*op.route, scratch);
      if (!few_.try_router(router, norm, scratch.rest())) return false;
      choose(*op.route, static_cast<const float*>(router.y), together ? plan.prepare : hopper::PrepareOp{});
    }
    run_job(plan.experts.weigh, stream_);
    if (!together) hopper::prepare_experts(plan.prepare, stream_);
    if (op.shared && !plan.shared) run(*op.shared, scratch.rest());
    hopper::narrow::launch(plan, kernels_.narrow_blocks, stream_);
    finish.combine = plan.experts.combine;
    finish.routed_earlier = true;
    finish_experts(finish, stream_);
    return true;
  }

  // ---- The MoE block in one kernel

  bool try_mega(const MoeOp& op, std::byte* memory) const {
    if (kernels_.mega == Kernels::Mega::never) return false;
    if (op.experts.tokens == 0 && !op.peers) return true;
    // Across ranks, this takes the others to have as many tokens. Large tiles leave no registers to spare.
    const int pairs = max(static_cast<int>(op.experts.pairs()), 1);
    const auto form =
        min(static_cast<hopper::Form>(tiling(std::array{op.experts.up, op.experts.down}, pairs, true).id),
            hopper::Form::medium);
    const std::string reason = why_not_mega(op.experts);
    if (kernels_.mega != Kernels::Mega::always && (!reason.empty() || form != hopper::Form::streaming))
      return false;
    EX_CHECK(reason.empty(), "the mega backend cannot run these experts: {}", reason);

    // With no tokens of its own, a rank still serves the others' with its experts.
    MoeOp fused = op.experts.tokens > 0 ? op : MoeOp{.experts = op.experts, .peers = op.peers};
    if (fused.route && op.experts.weight_on_input) run(*std::exchange(fused.route, std::nullopt), memory);
    if (fused.shared && !fits_beside(*fused.shared, op.experts))
      run(*std::exchange(fused.shared, std::nullopt), memory);
    Carver scratch(memory);
    const mega::Plan plan(scratch, fused, form);
    run_job(plan.experts.weigh, stream_);
    hopper::with_kernel_format(op.experts.up.format, [&]<Format kFormat> {
      mega::launch_layer<kFormat>(plan, kernels_.mega_blocks, stream_);
    });
    return true;
  }

  // ---- Tiled GEMMs

  Tiling tiling(std::span<const Weights> products, int tokens, bool routed) const {
    return kernels_.hopper ? hopper::choose_tiling(products, tokens, routed, kernels_.hopper_form)
                           : portable::choose_tiling(products, tokens, routed, kernels_.portable_form);
  }

  void gemm(const QuantizeOp& quantize, Gemm product, const Tiling& tiles) const {
    if (quantize.groups() <= tiles.own_groups) {
      product.quantize = quantize;
    } else {
      quantize_rows(quantize, stream_);
    }
    const Format format = product.weights.format;
    if (kernels_.hopper)
      return hopper::with_kernel_format(
          format, [&]<Format kFormat> { hopper::launch_gemm<kFormat>(product, tiles, stream_); });
    EX_CHECK(format != Format::mxfp4_fp8, "the cuda backend cannot run this product: {}",
             GpuBackend(kernels_).why_not(product.weights));
    portable::launch_gemm(product, tiles, stream_);
  }

  void tiled(const LinearOp& op, std::byte* memory, const QuantizeOp& rounded = {}) const {
    if (op.tokens == 0) return;
    Carver scratch(memory);
    LinearPlan plan(scratch, op);
    EX_CHECK(plan.quantize.rows == 0 || op.x_step == 0, "a product by heads needs weights that are not FP8");
    if (rounded.rows > 0) {
      plan.gemm.x = {rounded.codes, rounded.cols, rounded.scales};
      plan.quantize.rows = 0;
    }
    if (is_narrow(op)) {
      quantize_rows(plan.quantize, stream_);
      return hopper::narrow::launch(plan.gemm, stream_);
    }
    Tiling tiles = tiling({&op.weights, 1}, op.tokens, false);
    if (op.by_slices && kernels_.hopper && tiles.id == static_cast<int>(hopper::Form::large))
      tiles = hopper::tiling_of({&op.weights, 1}, hopper::Form::medium);
    gemm(plan.quantize, plan.gemm, tiles);
  }

  void gemms(const MlpPlan& plan) const {
    gemm(plan.quantize, plan.up, plan.tiling);
    gemm(plan.requantize, plan.down, plan.tiling);
  }

  const Kernels& kernels_;
  Stream stream_;
  FewTokens few_;
};

}  // namespace

bool takes_wgmma(const Kernels& kernels, const AttentionOp& op) {
  return kernels.hopper && !op.batch_invariant && hopper::has_prompt_kernel(op);
}

std::string why_not_mega(const ExpertsOp& op) {
  if (op.up.format == op.down.format) return {};
  return fmt::format("the two products need one format, and are {} and {}", name_of(op.up.format),
                     name_of(op.down.format));
}

void launch_all(const Kernels& kernels, Instructions instructions, Stream stream) {
  Launcher(kernels, stream).run(instructions);
}

}  // namespace expertly::gpu
