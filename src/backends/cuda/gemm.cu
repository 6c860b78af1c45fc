// The grouped GEMM on mma.sync and cp.async. A thread block has one tile, and all its warps copy and
// multiply.
#include <array>

#include "backends/cuda/gemm_sums.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/row_affine.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/formulas.h"

namespace expertly::portable {
namespace {

// Applies row scales, bias and activation, and stores. A thread has four neighbouring outputs, of every few
// tokens.
template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const gpu::Gemm& gemm, const gpu::Tile& tile)
      : gemm_(gemm),
        tile_(tile),
        gated_(gemm.weights.parts > 1),
        lanes_(gated_ ? C::kRows / 8 : C::kRows / 4),
        offset_(4 * static_cast<int>(threadIdx.x & (lanes_ - 1))),
        output_(C::first_output(gemm.weights, tile) + offset_) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rows_[i] = gpu::RowAffine::of(gemm, tile.expert, gated_ ? i / 4 : 0, output_ + i % 4,
                                    gpu::expansion_factor(C::kFormat));
  }

  template <class Activate>
  __device__ __forceinline__ void finish(const typename C::Sums& sums, const Activate& activate) const {
    const int row = gated_ ? offset_ + offset_ / 8 * 8 : offset_;
#pragma unroll 1
    for (int token = static_cast<int>(threadIdx.x) / lanes_; token < tile_.tokens;
         token += kThreads / lanes_) {
      const auto load = [&](int part, float (&to)[4]) {
        const float4 four = *reinterpret_cast<const float4*>(&sums[token][row + 8 * part]);
        const float raw[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) rows_[4 * part + i].apply(to[i] = raw[i]);
      };
      float values[4];
      load(0, values);
      if constexpr (kTakesGate<Activate>) {
        float ups[4];
        load(1, ups);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = activate(values[i], ups[i]);
      } else {
#pragma unroll
        for (float& value : values) value = activate(value);
      }
      store(token, values);
    }
  }

 private:
  __device__ __forceinline__ void store(int token, const float (&values)[4]) const {
    const gpu::Gemm::Output& y = gemm_.y;
    const int64_t index = (tile_.first_token + token) * y.stride + tile_.expert * y.expert_stride + output_;
    const int count = gemm_.weights.rows - output_;
    auto* rounded = static_cast<__nv_bfloat16*>(y.data) + index;
    if (y.dtype == DType::bf16 && count >= 4 && reinterpret_cast<uintptr_t>(rounded) % 8 == 0) {
      *reinterpret_cast<uint2*>(rounded) = {gpu::pack_bf16(values[0], values[1]),
                                            gpu::pack_bf16(values[2], values[3])};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count && y.dtype == DType::f32) static_cast<float*>(y.data)[index + i] = values[i];
      if (i < count && y.dtype != DType::f32) rounded[i] = __float2bfloat16(values[i]);
    }
  }

  const gpu::Gemm& gemm_;
  gpu::Tile tile_;
  bool gated_;
  int lanes_, offset_, output_;
  gpu::RowAffine rows_[8];  // four for the outputs or their gates, then four for their up rows
};

// A multistage cp.async pipeline over K. Copies for K tiles past the last read nothing, so it needs no tail.
template <class C>
__device__ __forceinline__ void multiply_tile(const gpu::Gemm& gemm, const gpu::Tile& tile,
                                              typename C::Shared& shared, WarpSums<C>& sums) {
  constexpr int kAhead = C::kStages - 1;
  const int k_tiles = ceil_div(gemm.weights.cols * C::kTokenElementBytes, C::kBlocks * kBlockBytes);

  // Prologue. Weights depend on no earlier kernel, so their copies start before the grid dependency wait.
  const WeightFetch<C> weights(gemm.weights, tile);
#pragma unroll 1
  for (int k_tile = 0; k_tile < kAhead; ++k_tile) weights(shared.stages[k_tile], k_tile);
  gpu::grid_dependency_wait();

  const TokenFetch<C> tokens(gemm, tile);
  const ScaleFetch<C> scales(gemm, tile);
  const auto finish_stage = [&](int stage, int k_tile) {
    tokens(shared.stages[stage], k_tile);
    scales(shared, stage, k_tile);
    ptx::cp_async_commit();
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < kAhead; ++k_tile) finish_stage(k_tile, k_tile);

// Main loop. After the sync, nobody reads the spare stage any more, so it can be refilled.
#pragma unroll 1
  for (int k_tile = 0, stage = 0, spare = kAhead; k_tile < k_tiles; ++k_tile) {
    ptx::cp_async_wait<kAhead - 1>();
    __syncthreads();
    weights(shared.stages[spare], k_tile + kAhead);
    finish_stage(spare, k_tile + kAhead);
    sums.add(shared, stage, tile.tokens, has_block_scales(gemm.weights.format));
    spare = stage;
    stage = stage == kAhead ? 0 : stage + 1;
  }
  ptx::cp_async_wait_all();
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ gpu::Gemm gemm, const __grid_constant__ gpu::Schedule schedule) {
  extern __shared__ __align__(kBlockBytes) uint8_t gemm_memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(gemm_memory);
  // Dependents launch only once the routing is complete, which lets the second GEMM read it without waiting.
  if (schedule.routed.given() && !gemm.routed_earlier) gpu::grid_dependency_wait();
  gpu::launch_dependents();
  const int index = static_cast<int>(blockIdx.x);
  if (index >= schedule.tiles()) {
    if (index == 0) gpu::grid_dependency_wait();  // else this grid could finish before those ahead of it
    return;
  }
  const gpu::Tile tile = schedule.tile(index, schedule.band_of(index));

  WarpSums<C> sums;
  multiply_tile<C>(gemm, tile, shared, sums);
  // Epilogue. The sums overlay the stages, so all warps must have left the main loop.
  const Epilogue<C> epilogue(gemm, tile);
  __syncthreads();
  sums.store(shared.sums, tile.tokens);
  __syncthreads();
  with_activation(gemm.activation, [&](const auto& activate) { epilogue.finish(shared.sums, activate); });
}

template <class C>
void launch_as(const gpu::Gemm& gemm, int tile_tokens, Stream stream) {
  static_assert(sizeof(typename C::Shared) <= gpu::Card::kMinSharedBytes);
  const Weights& weights = gemm.weights;
  const gpu::Schedule schedule{gemm.routed,     gemm.tokens,
                               weights.experts, ceil_div(weights.rows * weights.parts, C::kRows),
                               tile_tokens,     C::kTokenMultiple};
  const dim3 blocks(schedule.max_token_tiles() * schedule.row_tiles);
  gpu::launch(gemm_kernel<C>, {blocks, kThreads, sizeof(typename C::Shared)}, stream, gemm, schedule);
}

template <Format kFormat>
void launch_in(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) {
  constexpr std::array kLaunchers = {launch_as<Config<kFormat, tile_shape(kFormat, Form::streaming)>>,
                                     launch_as<Config<kFormat, tile_shape(kFormat, Form::medium)>>,
                                     launch_as<Config<kFormat, tile_shape(kFormat, Form::large)>>};
  kLaunchers.at(tiling.id)(gemm, tiling.tile_tokens, stream);
}

}  // namespace

void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) {
  if (is_fp8(gemm.weights.format)) return launch_in<Format::fp8>(gemm, tiling, stream);
  switch (gemm.weights.format) {
    case Format::nvfp4: return launch_in<Format::nvfp4>(gemm, tiling, stream);
    case Format::mxfp4: return launch_in<Format::mxfp4>(gemm, tiling, stream);
    case Format::int4: return launch_in<Format::int4>(gemm, tiling, stream);
    default: return launch_in<Format::bf16>(gemm, tiling, stream);
  }
}

}  // namespace expertly::portable
