// The epilogues of the large FP8 tile. A warp has 16 tokens to itself, and its sums come in two halves of 128
// weight rows. Each epilogue has three steps, which wide.cuh runs while a product is in flight:
//
//   1. take_first(), once the first half is complete;
//   2. take_second(), before the next tile's sums replace the first half;
//   3. finish(), before they replace the second.
#pragma once

#include "backends/hopper/quad_row.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

constexpr int kWarpTokens = 16;

// A thread has two tokens, 8 apart. Sums 4j and 4j + 1 are the first one's, for two of the j-th 8 weight
// rows, and the next two are the other's. With a gate, runs of 8 rows are gate and up by turns.
using HalfSums = float[64];

// A warpgroup has 64 tokens and both halves. Where that would leave one idle, each has only a second half.
__device__ __forceinline__ bool splits_rows(const gpu::Tile& tile) { return tile.tokens <= 64; }

// What the epilogues add to the block's shared memory.
template <class Base>
struct WideMemory : Base {
  int experts[8];  // of each warp's tile; only affines need it, and no register is free
  union alignas(1024) {
    bf16 boxes[8][2][kWarpTokens][64];  // a half for each warp, under the 128-byte swizzle
    struct {
      uint4 parked[8][4][32];
      float2 amax[8][8];
    } gated;
  };
};

// Each epilogue has a variant for the usual GEMMs, with half the code or less.
inline bool is_usual(const gpu::Gemm& gemm) {
  return !gemm.has_affines() && gemm.y.dtype != DType::f32 &&
         (gemm.activation.kind == Activation::Kind::identity || gemm.activation == Activation::swiglu());
}

// A warp's share of a tile.
template <bool kGated>
struct WideShare {
  static constexpr int kHalfOutputs = kGated ? 64 : 128;

  int first_token = 0, tokens = 0;  // it may have none
  int first_output = 0;             // of its first half, even if it lacks that
  bool split = false;

  WideShare() = default;

  __device__ WideShare(const gpu::Tile& tile, ThreadCoords coords) : split(splits_rows(tile)) {
    const int token = (split ? 0 : 64 * coords.group) + kWarpTokens * coords.warp;
    first_token = tile.first_token + token;
    tokens = ::min(tile.tokens - token, kWarpTokens);
    first_output = (2 * tile.row_tile + (split ? coords.group - 1 : 0)) * kHalfOutputs;
  }

  // Outputs past the matrix stay 0.
  __device__ __forceinline__ void apply_affines(const gpu::Gemm& gemm, int expert, int half,
                                                HalfSums& sums) const {
    const int first = first_output + half * kHalfOutputs + gpu::opaque_lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 64; i += i % 2 ? 3 : 1) {
      const int output = first + (kGated ? i / 8 : i / 4) * 8 + i % 2;
      auto row = gpu::RowAffine::of(gemm, expert, kGated ? i / 4 % 2 : 0, output);
      if (output >= gemm.weights.rows) row.bias = 0;
      row.apply(sums[i]);
      row.apply(sums[i + 2]);
    }
  }
};

// What both epilogues keep of their tile.
template <class Memory, bool kGated, bool kUsual>
class WideEpilogue {
 public:
  __device__ WideEpilogue(const gpu::Gemm& gemm, const CUtensorMap& output, Memory& shared,
                          ThreadCoords coords)
      : gemm_(gemm), output_(output), shared_(shared), coords_(coords) {}

  __device__ __forceinline__ void begin(const gpu::Tile& tile) {
    share_ = {tile, coords_};
    if (!kUsual) own_expert() = tile.expert;
  }

 protected:
  __device__ __forceinline__ void apply_affines(int half, HalfSums& sums) const {
    if (!kUsual && gemm_.has_affines()) share_.apply_affines(gemm_, own_expert(), half, sums);
  }
  __device__ int& own_expert() const { return shared_.experts[4 * coords_.group + coords_.warp]; }

  const gpu::Gemm& gemm_;
  const CUtensorMap& output_;
  Memory& shared_;
  ThreadCoords coords_;
  WideShare<kGated> share_;
};

// Activates gate and up, and rounds the results for the next GEMM. A tile's 128 share a scale.
template <class Memory, bool kUsual>
class GatedEpilogue : public WideEpilogue<Memory, true, kUsual> {
  using Base = WideEpilogue<Memory, true, kUsual>;
  using Base::gemm_, Base::shared_, Base::coords_, Base::share_;

 public:
  using Base::Base;

  // No registers are free yet, so the results wait in shared memory.
  __device__ __forceinline__ void take_first(HalfSums& sums) const {
    uint4* parked = own_parked();
    activate(0, sums, [&](int i, uint4 results) { parked[32 * i] = results; });
  }

  __device__ __forceinline__ void take_second(HalfSums& sums) {
#pragma unroll
    for (uint4& results : second_) results = {};  // else the last tile's would keep their registers
    activate(1, sums, [&](int i, uint4 results) { second_[i] = results; });
  }

  __device__ __forceinline__ void finish(HalfSums& /*sums*/) const {
    if (share_.tokens <= 0) return;
    const int lane = gpu::opaque_lane();
    uint32_t pairs[2][QuadRow::kPairs];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 results = i >= 4 ? second_[i - 4] : share_.split ? uint4{} : own_parked()[32 * i];
      pairs[0][2 * i] = results.x, pairs[1][2 * i] = results.y;
      pairs[0][2 * i + 1] = results.z, pairs[1][2 * i + 1] = results.w;
    }
    float amax[2] = {QuadRow{pairs[0]}.amax(), QuadRow{pairs[1]}.amax()};
    if (share_.split) share_amax(amax, lane);
    const int outputs = gemm_.weights.rows;
    const uint32_t groups = ceil_div<uint32_t>(outputs, kScaleBlock);
    const uint32_t group = static_cast<uint32_t>(share_.first_output + Share::kHalfOutputs) / kScaleBlock;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = 8 * i + lane / 4;
      const int64_t token = share_.first_token + own;
      const gpu::Fp8Scale scale(amax[i]);
      uint8_t* codes = static_cast<uint8_t*>(gemm_.y.data) + token * gemm_.y.stride + share_.first_output;
      QuadRow{pairs[i]}.store(scale, codes, lane, own < share_.tokens ? outputs - share_.first_output : 0,
                              share_.split ? Share::kHalfOutputs : 0);
      ptx::store_if(own < share_.tokens && lane % 4 == 0, gemm_.y.scales + token * groups + group,
                    scale.value);
    }
  }

 private:
  using Share = WideShare<true>;

  __device__ uint4* own_parked() const {
    return shared_.gated.parked[4 * coords_.group + coords_.warp][0] + gpu::opaque_lane();
  }

  // Calls keep(i, results) for each 16 outputs: in each 8, a BF16 pair of either token.
  template <class Keep>
  __device__ __forceinline__ void activate(int half, HalfSums& sums, const Keep& keep) const {
    if (share_.tokens <= 0) return;
    this->apply_affines(half, sums);
    const auto apply = [&](const auto& activation, int outputs) {
      if constexpr (kTakesGate<decltype(activation)>) {
        const auto pair = [&](int i) {
          return gpu::pack_bf16(activation(sums[i], sums[i + 4]), activation(sums[i + 1], sums[i + 5]));
        };
#pragma unroll
        for (int i = 0; i < 64; i += 16)
          keep(i / 16, i < outputs ? uint4{pair(i), pair(i + 2), pair(i + 8), pair(i + 10)} : uint4{});
      }
    };
    if (kUsual)
      return apply([](float gate, float up) { return gate * quick_sigmoid(gate) * up; }, Share::kHalfOutputs);
    // The branches keep ptxas from starting more activations than it has registers for.
    const int outputs = gemm_.weights.rows - share_.first_output - half * Share::kHalfOutputs;
    with_activation(gemm_.activation, [&](const auto& activation) { apply(activation, outputs); });
  }

  // The two warps that have the same tokens tell each other their largest outputs.
  __device__ __forceinline__ void share_amax(float (&amax)[2], int lane) const {
    const auto slot_of = [&](int group) -> float2& {
      return shared_.gated.amax[4 * group + coords_.warp][lane / 4];
    };
    slot_of(coords_.group) = {amax[0], amax[1]};
    ptx::named_barrier_sync<64>(GemmBarrier::warp_pair, coords_.warp);
    const float2 other = slot_of(1 - coords_.group);
    ptx::named_barrier_sync<64>(GemmBarrier::warp_pair, coords_.warp);
    amax[0] = fmaxf(amax[0], other.x);
    amax[1] = fmaxf(amax[1], other.y);
  }

  uint4 second_[4];
};

// Stores the outputs of a GEMM with no gate. TMA takes BF16 from shared memory, a half at a time.
template <class Memory, bool kUsual>
class PlainEpilogue : public WideEpilogue<Memory, false, kUsual> {
  using Base = WideEpilogue<Memory, false, kUsual>;
  using Base::gemm_, Base::output_, Base::shared_, Base::coords_, Base::share_;

 public:
  using Base::Base;

  __device__ __forceinline__ void take_first(HalfSums& sums) const { store(0, sums); }
  __device__ __forceinline__ void take_second(HalfSums& /*sums*/) const {}  // TMA is reading the boxes
  __device__ __forceinline__ void finish(HalfSums& sums) const { store(1, sums); }

 private:
  using Share = WideShare<false>;

  __device__ __forceinline__ void store(int half, HalfSums& sums) const {
    if (share_.tokens <= 0) return;
    this->apply_affines(half, sums);
    if (!kUsual && gemm_.activation.kind != Activation::Kind::identity) {
      with_activation(gemm_.activation, [&](const auto& activation) {
        if constexpr (!kTakesGate<decltype(activation)>) {
#pragma unroll
          for (float& sum : sums) sum = activation(sum);
        }
      });
    }
    if (!kUsual && gemm_.y.dtype == DType::f32) return store_floats(half, sums);
    store_bf16(half, sums);
  }

  __device__ __forceinline__ void store_floats(int half, const HalfSums& sums) const {
    const int lane = gpu::opaque_lane();
    const int first = share_.first_output + half * Share::kHalfOutputs + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = 8 * i + lane / 4;
      float* y = static_cast<float*>(gemm_.y.data) + (share_.first_token + own) * gemm_.y.stride + first;
      const int wanted = own < share_.tokens ? gemm_.weights.rows - first : 0;
#pragma unroll
      for (int output = 0; output < Share::kHalfOutputs; output += 8) {
        const float* pair = sums + output / 2 + 2 * i;
        ptx::store_if(output < wanted, reinterpret_cast<uint2*>(y + output),
                      {__float_as_uint(pair[0]), __float_as_uint(pair[1])});
      }
    }
  }

  __device__ __forceinline__ void store_bf16(int half, const HalfSums& sums) const {
    auto& boxes = shared_.boxes[4 * coords_.group + coords_.warp];
    const int lane = gpu::opaque_lane();
    ptx::tma_store_wait_read<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int run = (i / 2 % 2 * 4 + lane / 8) ^ lane % 8;
      const float* own = sums + i / 2 * 16 + i % 2 * 2;
      const auto pair = [&](int j) { return gpu::pack_bf16(own[4 * j], own[4 * j + 1]); };
      ptx::stmatrix<false>(&boxes[i / 4][i % 2 * 8 + lane % 8][8 * run],
                           {pair(0), pair(1), pair(2), pair(3)});
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      ptx::tma_store_4d(output_, share_.first_output + half * Share::kHalfOutputs + 64 * box,
                        kWarpTokens - share_.tokens, share_.first_token + share_.tokens, 0,
                        ptx::shared_address(boxes[box]));
    }
  }
};

}  // namespace expertly::hopper
