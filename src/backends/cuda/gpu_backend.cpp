#include "backends/cuda/gpu_backend.h"

#include <array>

#include "core/check.h"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

// Room for a product's input as FP8, if its weights are FP8.
struct Fp8Tokens {
  int cols;
  bool needed;
  uint8_t* codes;
  float* scales;

  Fp8Tokens(Carver& scratch, const Weights& weights, int64_t rows)
      : cols(weights.cols),
        needed(is_fp8(weights.format)),
        codes(scratch.take<uint8_t>(needed ? rows * cols : 0)),
        scales(scratch.take<float>(needed ? rows * ceil_div(cols, kScaleBlock) : 0)) {}

  // It has no rows if there is nothing to quantise.
  QuantizeOp fill_from(const bf16* x, int64_t stride, const int* x_rows, int rows) const {
    return {x, stride, x_rows, needed ? rows : 0, cols, codes, scales};
  }

  // What the product reads, once `filling` has run.
  Gemm::Input input(const QuantizeOp& filling) const {
    if (needed) return {codes, cols, scales, nullptr, 0};
    return {filling.x, filling.x_stride, nullptr, filling.x_rows, 0};
  }
};

struct ExpertBuffers {
  int* sources;
  int* rows;
  RoutedRows routed;
  bf16* weighted;
  Fp8Tokens fp8_inputs;
  bf16* inner;
  Fp8Tokens fp8_inner;
  bf16* outputs;

  ExpertBuffers(Carver& scratch, const ExpertsOp& op)
      : sources(scratch.take<int>(op.pairs())),
        rows(scratch.take<int>(op.pairs())),
        routed{scratch.take<Band>(op.pairs() / Tiling::kFewestTokens + op.up.experts), scratch.take<int>(1),
               scratch.take<int>(2)},
        weighted(scratch.take<bf16>(op.weight_on_input ? op.pairs() * op.up.cols : 0)),
        fp8_inputs(scratch, op.up, op.weight_on_input ? op.pairs() : op.tokens),
        inner(scratch.take<bf16>(op.pairs() * op.up.rows)),
        fp8_inner(scratch, op.down, op.pairs()),
        outputs(scratch.take<bf16>(op.pairs() * op.down.rows)) {}
};

}  // namespace

std::string GpuBackend::why_not(const Weights& weights) const {
  if (weights.format == Format::f16 || weights.format == Format::f32) {
    return fmt::format("it does not multiply {} weights", name_of(weights.format));
  }
  const int multiple = is_fp8(weights.format) ? 16 : 8;
  if (weights.cols % multiple != 0) {
    return fmt::format("a {} matrix has {} columns, which is not a multiple of {}", name_of(weights.format),
                       weights.cols, multiple);
  }
  if (weights.experts * weights.parts > 1 && weights.rows % 8 != 0) {
    return fmt::format("a stack of matrices has {} rows in each, which is not a multiple of 8", weights.rows);
  }
  return {};
}

std::string GpuBackend::why_not(const AttentionOp& op) const {
  const bool latent = op.value_column == 0;
  const bool fits =
      latent ? op.key_width <= 576 && op.value_width <= 512 : greater(op.key_width, op.value_width) <= 256;
  if (fits && op.key_width % 8 == 0 && op.value_width % 8 == 0) return {};
  return fmt::format(
      "attention has keys of width {} and values of width {}; both must be multiples of 8, up to {}",
      op.key_width, op.value_width, latent ? "576 and 512" : "256");
}

size_t GpuBackend::scratch_bytes(const LinearOp& op) const {
  return carved_size<Fp8Tokens>(op.weights, op.tokens);
}

size_t GpuBackend::scratch_bytes(const ExpertsOp& op) const { return carved_size<ExpertBuffers>(op); }

size_t GpuBackend::scratch_bytes(const RouteOp& op) const {
  Carver scratch;
  router_product(op, scratch);
  return scratch.used();
}

void GpuBackend::run(const LinearOp& op, Context context) const {
  if (op.tokens == 0) return;
  Carver scratch(context.scratch);
  const Fp8Tokens fp8(scratch, op.weights, op.tokens);
  EX_CHECK(!fp8.needed || op.x_step == 0, "a product by heads needs weights that are not FP8");
  const QuantizeOp quantizing = fp8.fill_from(op.x, op.x_stride, op.x_rows, op.tokens);
  quantize_rows(quantizing, context.stream);
  Gemm::Input x = fp8.input(quantizing);
  x.step = op.x_step;
  multiply({op.weights,
            op.activation,
            op.scale,
            op.tokens,
            x,
            {op.y, op.y_dtype, op.y_stride, nullptr, op.y_step}},
           choose_tiling({&op.weights, 1}, op.tokens, false), context.stream);
}

void GpuBackend::run(const RouteOp& op, Context context) const {
  Carver scratch(context.scratch);
  const LinearOp product = router_product(op, scratch);
  run(product, {context.stream, scratch.rest()});
  choose_experts(op, static_cast<const float*>(product.y), context.stream);
}

void GpuBackend::run(const ExpertsOp& op, Context context) const {
  if (op.tokens == 0) return;
  Carver scratch(context.scratch);
  const ExpertBuffers buffers(scratch, op);
  const Stream stream = context.stream;
  const int pairs = static_cast<int>(op.pairs());
  const Tiling tiling = choose_tiling(std::array{op.up, op.down}, pairs, true);

  const int pairs_per_input = op.weight_on_input ? 1 : op.top_k;
  const bf16* inputs = op.weight_on_input ? buffers.weighted : op.x;
  if (op.weight_on_input) {
    run_job(WeighInputs{op.x, op.weights, op.top_k, pairs, op.up.cols, buffers.weighted}, stream);
  }
  const QuantizeOp quantizing =
      buffers.fp8_inputs.fill_from(inputs, op.up.cols, nullptr, pairs / pairs_per_input);
  Gemm::Input x = buffers.fp8_inputs.input(quantizing);
  const RoutedRows routed = op.tokens == 1 ? RoutedRows{.ids = op.ids} : buffers.routed;
  if (routed.ids) {
    x.repeated = !op.weight_on_input;
    quantize_rows(quantizing, stream);
  } else {
    x.rows = buffers.sources;
    sort_by_expert({op.ids, pairs, op.up.experts, pairs_per_input, tiling.tile_tokens, buffers.sources,
                    buffers.rows, routed},
                   quantizing, stream);
  }

  const QuantizeOp requantizing = buffers.fp8_inner.fill_from(buffers.inner, op.up.rows, nullptr, pairs);
  const bool fused = tiling.requantizes && buffers.fp8_inner.needed;
  const Gemm::Output inner =
      fused ? Gemm::Output{requantizing.codes, DType::e4m3, op.up.rows, requantizing.scales, 0}
            : Gemm::Output{buffers.inner, DType::bf16, op.up.rows, nullptr, 0};
  multiply({op.up, op.activation, 1, pairs, x, inner, routed}, tiling, stream);
  if (!fused) quantize_rows(requantizing, stream);

  const Gemm::Output outputs{buffers.outputs, DType::bf16, op.down.rows, nullptr, 0};
  multiply({op.down, {}, 1, pairs, buffers.fp8_inner.input(requantizing), outputs, routed, true}, tiling,
           stream);
  combine_experts(op, buffers.outputs, routed.ids ? nullptr : buffers.rows, stream);
}

void GpuBackend::run(const NormOp& op, Context context) const {
  EX_CHECK(op.width % 8 == 0 && op.width <= kMaxNormWidth,
           "a norm has width {}; on a GPU it must be a multiple of 8, up to {}", op.width, kMaxNormWidth);
  normalize(op, context.stream);
}

}  // namespace expertly::gpu
