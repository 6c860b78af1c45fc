// What the GPU kernels can run, and the scratch that they need.
#include "backends/gpu/backend.h"

#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/select.h"
#include "backends/cuda/sparse.h"
#include "backends/gpu/launcher.h"
#include "backends/hopper/attention.h"
#include "backends/hopper/gemv/plan.h"
#include "backends/hopper/narrow/plan.h"
#include "backends/hopper/skinny/plan.h"
#include "backends/mega/plan.h"
#include "core/check.h"
#include "core/cuda_api.h"
#include "core/overloaded.h"
#include "ops/route.h"

namespace expertly {
namespace gpu {
namespace {

std::string why_not_weights(const Kernels& kernels, const Weights& weights) {
  if (weights.format == Format::mxfp4_fp8 && !kernels.hopper)
    return "it multiplies MXFP4 weights only by BF16 activations";
  if (weights.format == Format::f16 || weights.format == Format::f32)
    return fmt::format("it does not multiply {} weights", name_of(weights.format));
  const int multiple = is_fp8(weights.format) ? 16 : 8;
  if (weights.cols % multiple != 0) {
    return fmt::format("a {} matrix has {} columns, which is not a multiple of {}", name_of(weights.format),
                       weights.cols, multiple);
  }
  if (weights.experts * weights.parts > 1 && weights.rows % 8 != 0)
    return fmt::format("a stack of matrices has {} rows in each, which is not a multiple of 8", weights.rows);
  return {};
}

std::string why_not_attention(const AttentionOp& op) {
  const bool latent = op.value_column == 0;
  const bool fits =
      latent ? op.key_width <= 640 && op.value_width <= 512 : max(op.key_width, op.value_width) <= 256;
  if (fits && op.key_width % 8 == 0 && op.value_width % 8 == 0) return {};
  return fmt::format(
      "attention has keys of width {} and values of width {}; both must be multiples of 8, up to {}",
      op.key_width, op.value_width, latent ? "640 and 512" : "256");
}

std::string why_not_expanded(const Kernels& kernels, const ExpandedAttentionOp& op) {
  if (!kernels.hopper) return "it reads MLA only in the absorbed form";
  if (hopper::has_prompt_kernel(op)) return {};
  return fmt::format("expanded heads have widths {} + {} and {}, and must have 128 + 64 and 128",
                     op.key_width, op.rotary_width(), op.value_width);
}

std::string why_not_select(const SelectOp& op) {
  const int width = op.keys.width;
  if (width % 8 == 0 && width <= 256 && op.heads <= (width > 128 ? 8 : 64)) return {};
  return fmt::format(
      "an indexer has {} heads of {}; the width must be a multiple of 8, with up to 64 heads of 128 or 8 of "
      "256",
      op.heads, width);
}

std::string why_not_sparse(const SparseAttentionOp& sparse) {
  const AttentionOp& op = sparse.attention;
  const bool latent = op.value_column == 0;
  const bool fits = op.key_width <= (latent ? 576 : 256) && op.value_width <= (latent ? 512 : 256);
  if (fits && op.key_width % 8 == 0 && op.value_width % 8 == 0 && op.scale > 0) return {};
  return fmt::format(
      "sparse attention has keys of width {}, values of width {} and a scale of {}; the widths must be "
      "multiples of 8, up to {}, and the scale positive",
      op.key_width, op.value_width, op.scale, latent ? "576 and 512" : "256");
}

std::string why_not_recurrent(const RecurrentOp& op) {
  if (op.value_width % 4 == 0) return {};
  return fmt::format("a recurrent head has values of width {}, which is not a multiple of 4", op.value_width);
}

// Hopper's prompt kernel reads an FP8 cache through a BF16 copy.
size_t decoded_bytes(const Kernels& kernels, const AttentionOp& op) {
  if (!op.cache.is_fp8() || !takes_wgmma(kernels, op)) return 0;
  const int64_t pages = int64_t{op.batch.tokens} * ceil_div(op.batch.max_length, kPageTokens);
  return carved_size<DecodePromptPages>(
      op, static_cast<int>(min<int64_t>(pages, DecodePromptPages::most_pages(op.cache))));
}

std::string why_not_norm(const NormOp& op) {
  if (op.width % 8 == 0 && op.width <= kMaxNormWidth) return {};
  return fmt::format("a norm has width {}; it must be a multiple of 8, up to {}", op.width, kMaxNormWidth);
}

}  // namespace

std::string GpuBackend::why_not(const Op& any) const {
  return std::visit(
      Overloaded{
          [&](const LinearOp& op) { return why_not_weights(kernels_, op.weights); },
          [&](const NormOp& op) { return why_not_norm(op); },
          [&](const ExpertsOp& op) { return kernels_.mega == Kernels::Mega::always ? why_not_mega(op) : ""; },
          [&](const AttentionOp& op) { return why_not_attention(op); },
          [&](const ExpandedAttentionOp& op) { return why_not_expanded(kernels_, op); },
          [](const SelectOp& op) { return why_not_select(op); },
          [](const SparseAttentionOp& op) { return why_not_sparse(op); },
          [](const RecurrentOp& op) { return why_not_recurrent(op); },
          [](const auto& /*op*/) { return std::string(); },
      },
      any);
}

size_t GpuBackend::scratch_bytes(const Op& any) const {
  const auto of_few_tokens = [&](const MoeOp& op) {
    return kernels_.gemv
               ? max(carved_size<hopper::gemv::LayerPlan>(op), carved_size<hopper::skinny::LayerPlan>(op))
               : 0;
  };
  // The router's products, and a shared expert that runs apart, lie after the plan.
  const auto of_narrow = [&](MoeOp op) {
    if (!kernels_.gemv) return size_t{0};
    const int tokens = op.experts.tokens =
        min(op.experts.tokens, hopper::narrow::kMaxPairs / op.experts.top_k);
    if (op.route) op.route->tokens = tokens;
    if (op.shared) op.shared->tokens = tokens;
    return carved_size<hopper::narrow::LayerPlan>(op) + (op.route ? scratch_bytes(*op.route) : 0) +
           (op.shared ? scratch_bytes(*op.shared) : 0);
  };
  const auto of_mega = [&](const MoeOp& op) {
    return kernels_.mega != Kernels::Mega::never ? carved_size<mega::Plan>(op) : 0;
  };
  return std::visit(
      Overloaded{
          [](const LinearOp& op) { return carved_size<LinearPlan>(op); },
          [&](const MlpOp& op) {
            return max(carved_size<MlpPlan>(op, op.tokens), scratch_bytes(parts_of(op)));
          },
          [](const RouteOp& op) {
            Carver scratch;
            router_product(op, scratch);
            return scratch.used();
          },
          [&](const ExpertsOp& op) {
            const MoeOp alone{.experts = op};
            return max(carved_size<ExpertsPlan>(op),
                       std::max({of_few_tokens(alone), of_narrow(alone), of_mega(alone)}));
          },
          [&](const MoeOp& op) {
            return std::max({of_few_tokens(op) + scratch_bytes(parts_of(op)), of_narrow(op), of_mega(op)});
          },
          [](const RopeOp& op) { return op.staged_bytes(); },
          [&](const AttentionOp& op) { return decoded_bytes(kernels_, op) + attention_scratch_bytes(op); },
          [](const ExpandedAttentionOp& op) {
            AttentionOp absorbed = op.absorbed;
            absorbed.batch.tokens = 1;  // only decoding needs more for more
            return attention_scratch_bytes(absorbed);
          },
          [](const SelectOp& op) { return selection_scratch_bytes(op); },
          [](const SparseAttentionOp& op) { return sparse_scratch_bytes(op); },
          [](const RecurrentOp& op) { return chunked_scratch_bytes(op); },
          [](const auto& /*op*/) { return size_t{0}; },
      },
      any);
}

void GpuBackend::launch(std::span<const Instruction> instructions, Stream stream) const {
  launch_all(kernels_, instructions, stream);
}

}  // namespace gpu

bool is_hopper(Device device) {
  int major = 0;
  EX_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.gpu));
  return major == 9;
}

const Backend& cuda_backend() {
  static const gpu::GpuBackend backend(gpu::Kernels::of_cuda());
  return backend;
}

const Backend& hopper_backend() {
  static const gpu::GpuBackend backend(gpu::Kernels::of_hopper());
  return backend;
}

const Backend& mega_backend() {
  static const gpu::GpuBackend backend(gpu::Kernels::of_mega());
  return backend;
}

const Backend& fastest_gpu_backend() {
  static const gpu::GpuBackend backend(gpu::Kernels::fastest());
  return backend;
}

}  // namespace expertly
