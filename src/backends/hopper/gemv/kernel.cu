// One kernel for every pass and format, so that its code stays in the instruction cache from pass to pass.
#include "backends/cuda/launch.cuh"
#include "backends/hopper/gemv/chooser.cuh"
#include "backends/hopper/gemv/feeder.cuh"
#include "backends/hopper/gemv/strip.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper::gemv {
namespace {

using Kind = Pass::Kind;

// `normed`, if given, is the first part's input.
__device__ __forceinline__ void stage_parts(const Pass& pass, Memory memory, const bf16* normed = nullptr) {
  const int thread = gpu::BlockTeam::rank();
#pragma unroll 1
  for (int i = 0; i < 2 && pass.parts[i].strips > 0; ++i) {
    // The second from the last warp on, as the first ones may have had a round more.
    stage_inputs(pass.parts[i], normed ? normed : static_cast<const bf16*>(pass.parts[i].gemm.x.data), memory,
                 i ? kThreads - 32 * (thread / 32 + 1) + thread % 32 : thread);
  }
}

__device__ __forceinline__ void prepare_dense(const Pass& pass, Memory memory, Strip& strip) {
  const int thread = gpu::BlockTeam::rank();
  gpu::Floats gains{};
  if (8 * thread < pass.norm.width) gains = reinterpret_cast<const gpu::Floats*>(pass.norm.weight)[thread];
  strip.fetch_scales();
  gpu::grid_dependency_wait();
  const Part& part = pass.parts[0];
  bf16* normed = nullptr;
  if (pass.norm.weight) {
    const bool fp8 = is_fp8(part.gemm.weights.format);
    normed = memory.at<bf16>(fp8 ? pass.work : part.inputs);
    normalize_into(pass.norm, gains, memory.header(), normed, part.padded_cols);
    if (!fp8) return;
    meet();
  }
  stage_parts(pass, memory, normed);
}

// `up` admits `down` only when the router has finished, so `down` chooses without waiting for `up`.
__device__ __forceinline__ void prepare_routed(const Pass& pass, Memory memory, Chooser& chooser,
                                               Strip& strip) {
  const int thread = gpu::BlockTeam::rank();
  const ExpertsOp& op = pass.experts;
  Header& header = memory.header();
  const bool up = pass.kind == Kind::up;
  if (up) {
    gpu::grid_dependency_wait();
    gpu::launch_dependents();
  }
  int given = 0;
  if (up) chooser.load();
  if (!pass.logits && thread < op.top_k) given = __ldcg(op.ids + thread);
  if (up) stage_parts(pass, memory);
  if (pass.logits) {
    chooser.choose();
  } else if (thread < op.top_k) {
    announce(header, thread, given);
  }
  barrier(header.chosen).wait(0);
  strip.fetch_scales();
  if (up) return;

  if (pass.logits) {
    if (thread < 32) chooser.weigh(blockIdx.x == 0);
  } else if (thread < op.top_k || (thread == kMaxSlots && op.shared_gate)) {
    header.weights[thread] = __ldcg(thread < op.top_k ? op.weights + thread : op.shared_gate);
  }
  gpu::grid_dependency_wait();
  stage_parts(pass, memory);
}

// The weighted sum over the slots, in their order, of this block's strips.
__device__ __forceinline__ void sum_slots(const Pass& pass, const Header& header) {
  const ExpertsOp& op = pass.experts;
  const int strips = small_quotient(pass.parts[0].strips, op.top_k);
  const int strip = gpu::BlockTeam::rank() / 16;
  const int row = gpu::BlockTeam::rank() % 16;
  const int output = (static_cast<int>(blockIdx.x) * strips + strip) * 16 + row;
  if (strip >= strips || output >= op.down.rows) return;
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot < kMaxSlots; ++slot) {
    if (slot < op.top_k && header.ids[slot] >= 0 && header.ids[slot] < op.up.experts)
      sum = fmaf(header.weights[slot], header.outputs[strip * op.top_k + slot][row], sum);
  }
  if (op.shared) {
    const Part& shared = pass.parts[1];
    const float value = shared.strips > 0 ? header.outputs[shared.first_warp + strip][row]
                                          : static_cast<float>(op.shared[output]);
    sum = fmaf(op.shared_gate ? header.weights[kMaxSlots] : 1, value, sum);
  }
  reinterpret_cast<__nv_bfloat16*>(op.y)[output] = __float2bfloat16(sum);
}

__global__ void __launch_bounds__(kThreads + 32 * kGroups, 2) gemv_kernel(const __grid_constant__ Pass pass) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const Memory memory{bytes};
  Header& header = memory.header();
  const int thread = gpu::BlockTeam::rank();
  const int warp = uniform(thread / 32);
  const bool feeds = warp >= 4 * kGroups;
  const int group = feeds ? warp % 4 : warp / 4;
  const bool second = pass.parts[1].strips > 0 && group >= pass.parts[1].first_warp / 4;
  const Part& part = pass.parts[second];

  if (pass.kind != Kind::up) gpu::launch_dependents();
  if (thread < 2 * kGroups * kMaxStages)
    memory.at<Barrier>(0)[thread].init(thread < kGroups * kMaxStages ? 1 : 4);
  if (thread == 0) {
    barrier(header.chosen).init(::max(pass.experts.top_k, 1));
    header.staged = false;
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  Chooser chooser(pass, memory);
  if (feeds) return feed(part, pass.kind != Kind::dense && !second, pass.kind == Kind::up, memory, group);

  Strip strip(part, memory, warp);
  if (pass.kind == Kind::dense) {
    prepare_dense(pass, memory, strip);
  } else {
    prepare_routed(pass, memory, chooser, strip);
  }
  gpu::await_copies();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  meet();
  *static_cast<volatile bool*>(&header.staged) = true;

  const gpu::Gemm::Output& y = part.gemm.y;
  strip.finish([&](int output, int row, float value) {
    const __nv_bfloat16 rounded = __float2bfloat16(value);
    if (pass.kind == Kind::down) {
      header.outputs[warp][row] = __bfloat162float(rounded);
    } else if (y.dtype == DType::f32) {
      static_cast<float*>(y.data)[output] = value;
    } else {
      static_cast<__nv_bfloat16*>(y.data)[strip.slot() * y.stride + output] = rounded;
    }
  });
  if (pass.kind != Kind::down) return;
  meet();
  sum_slots(pass, header);
}

}  // namespace

void launch(const Pass& planned, Stream stream) {
  Pass pass = planned;
  for (Part& part : pass.parts) {
    if (part.strips > 0) part.map = map_half_strips(part.gemm.weights, part.blocks);
  }
  // Blocks with no strips hold their SM's place. Else the pass after the next could settle beside another
  // kernel's block, and leave shared memory in two halves that are both too small.
  const Part& first = pass.parts[0];
  const bool router = pass.kind == Kind::dense && !pass.leads;
  const int blocks =
      router ? ceil_div(first.gemm.weights.rows, first.strips * first.strip_outputs) : multiprocessor_count();
  const size_t shared_bytes = pass.leads ? kLeadingBytes : kFollowingBytes;
  gpu::launch(gemv_kernel, {dim3(blocks), kThreads + 32 * kGroups, shared_bytes}, stream, pass);
}

}  // namespace expertly::hopper::gemv
