// A consumer warpgroup: it multiplies its unit of each tile, and stores the results.
#pragma once

#include "backends/hopper/multiply.cuh"
#include "backends/hopper/narrow/ring.cuh"
#include "backends/hopper/quad_row.cuh"
#include "backends/hopper/staging.cuh"

namespace expertly::hopper::narrow {

// An instruction's width is a power of two, but a MixedConfig's shared expert starts with a smaller step.
constexpr int kLeastSharedWidth = max_tokens(true) + 8;
constexpr bool is_width(int tokens) {
  return (tokens > 0 && (tokens & (tokens - 1)) == 0) || tokens == kLeastSharedWidth;
}

// A warp's sums for a tile. A thread has two neighbouring tokens of each eight, in two rows that are 8 apart:
// two outputs, or a gate and an up row, whose result replaces the first.
template <int kTokens>
class Sums {
 public:
  // It reads only weights.
  __device__ __forceinline__ Sums(const Tile& tile, ThreadCoords coords)
      : tile_(tile),
        gemm_(tile.problem.gemm),
        gated_(gemm_.weights.parts > 1),
        first_output_((4 * (tile.first_unit + coords.group) + coords.warp) * (gated_ ? 8 : 16)) {
#pragma unroll
    for (int half = 0; half < 2 && gemm_.has_affines(); ++half)
      affines_[half] =
          gpu::RowAffine::stored(gemm_.weights, tile.expert, gated_ ? half : 0, output(gated_ ? 0 : half));
  }

  // Takes the tensor cores' sums, which are 1 / factor of the true ones.
  template <int kCount>
  __device__ __forceinline__ void take(const float (&sums)[kCount], float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      affines_[i / 2 % 2].times(gemm_.scale * factor).apply(sums_[i] = sums[i]);
  }

  template <Outputs kOutputs, class Row>
  __device__ __forceinline__ void store(const Row& y_row) {
    Activation activation = gemm_.activation;
    if (kOutputs == Outputs::swiglu) activation.kind = Activation::Kind::swiglu;
    if ((kOutputs == Outputs::swiglu || kOutputs == Outputs::any) &&
        gemm_.activation.kind != Activation::Kind::identity) {
      with_activation(activation, [&](const auto& activate) {
        for_each_run([&](int /*first*/, float* sums) {
          activate_pair(activate, sums[0], sums[2]);
          activate_pair(activate, sums[1], sums[3]);
        });
      });
    }
    const auto start_of = [&](int token) {
      return y_row(::min(token, tile_.tokens - 1)) * gemm_.y.stride + tile_.expert * gemm_.y.expert_stride;
    };
    if (kOutputs == Outputs::any ? tile_.problem.stores_runs : kOutputs != Outputs::floats) [[likely]]
      return store_runs(start_of);
    if (kOutputs == Outputs::floats || gemm_.y.dtype == DType::f32)
      return store_one_by_one<float>(start_of, [](float sum) { return sum; });
    store_one_by_one<uint16_t>(start_of,
                               [](float sum) { return __bfloat16_as_ushort(__float2bfloat16(sum)); });
  }

 private:
  __device__ int output(int half) const { return first_output_ + 8 * half + lane() / 4; }

  // Calls body(first token, its four sums) for each run of 8 tokens in the instruction's width.
  template <class Body>
  __device__ __forceinline__ void for_each_run(const Body& body) {
#pragma unroll
    for (int first = 0; first < kTokens; first += 8) {
      if (is_width(first) && first >= tile_.tokens) break;
      body(first, sums_ + first / 2);
    }
  }

  // Transposes the sums, so that four lanes store all of a token's at once.
  template <class Start>
  __device__ __forceinline__ void store_runs(const Start& start_of) {
    const int first_output = first_output_ + QuadSector::offset(lane());
    const int wanted = first_output < gemm_.weights.rows && !(lane() % 2 && gated_) ? tile_.tokens : 0;
    bf16* y = static_cast<bf16*>(gemm_.y.data) + first_output;
    for_each_run([&](int first, const float* sums) {
      const uint32_t upper = ptx::movmatrix(gpu::pack_bf16(sums[0], sums[1]));
      const uint32_t lower = ptx::movmatrix(gpu::pack_bf16(sums[2], sums[3]));
      const uint2 four = QuadSector::trade(upper, lower, lane());
      const int token = first + lane() / 4;
      auto* to =
          reinterpret_cast<uint2*>(y + ptx::opaque(start_of(token)));  // opaque spares the store a branch
      if (token < wanted) *to = four;
    });
  }

  template <class T, class Start, class Convert>
  __device__ __forceinline__ void store_one_by_one(const Start& start_of, const Convert& convert) {
    const int wanted[2] = {output(0) < gemm_.weights.rows ? tile_.tokens : 0,
                           output(1) < gemm_.weights.rows && !gated_ ? tile_.tokens : 0};
    T* y = static_cast<T*>(gemm_.y.data) + output(0);
    for_each_run([&](int first, const float* sums) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = first + lane() % 4 * 2 + i;
        T* to = y + start_of(token);
        ptx::store_if(token < wanted[0], to, convert(sums[i]));
        ptx::store_if(token < wanted[1], to + 8, convert(sums[2 + i]));
      }
    });
  }

  const Tile& tile_;
  const gpu::Gemm& gemm_;
  bool gated_;
  int first_output_;
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
  float sums_[kTokens / 2] = {};
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Ring<C>& ring, int warp) : ring_(ring), coords_{warp / 4 - 1, warp % 4, lane()} {}

  // y_row(token) is asked only of the tile's own tokens. A tile with none takes no stages, and is a
  // rehearsal.
  template <class Row>
  __device__ __forceinline__ void run(const Tile& tile, const Row& y_row) {
    if (coords_.group >= tile.units) [[unlikely]] {
#pragma unroll 1
      for (int left = tile.tokens > 0 ? tile.problem.k_tiles : 0; left > 0; --left) {
        with_next_stage([&](int stage) { ring_.empty(stage).arrive_as_warp(coords_.lane); });
      }
      return;
    }
    Results results(tile, coords_);
    if (tile.tokens > 0) with_layout<C>(tile, [&]<class L> { multiply<L>(tile, results); });
    results.template store<C::kOutputs>(y_row);
  }

 private:
  using Results = Sums<C::OfShared::kTokens>;

  // The body must release it.
  template <class Body>
  __device__ __forceinline__ void with_next_stage(const Body& body) {
    ring_.full(cursor_.stage).wait(cursor_.parity);
    body(cursor_.stage);
    cursor_.advance(ring_.shape.stages);
  }

  // It takes the narrowest instruction that holds the tokens.
  template <class L, int kWidth = L::kTokens == C::kTokens ? 8 : kLeastSharedWidth>
  __device__ __forceinline__ void multiply(const Tile& tile, Results& results) {
    if constexpr (kWidth < L::kTokens) {
      if (tile.tokens > kWidth) return multiply<L, min(2 * kWidth, L::kTokens)>(tile, results);
    }
    float sums[kWidth / 2] = {};
    gpu::RowExponents exponents;
    sum_stages<L, kWidth>(tile.problem.gemm, tile.problem.k_tiles, sums, [&](float* to) {
      with_next_stage([&](int stage) {
        const Operands operands{ring_.tokens(stage), ring_.weights(stage) + coords_.group * L::kUnitBytes,
                                ring_.scales(stage).of_tokens[0],
                                ring_.scales(stage).of_weights[0] + coords_.group};
        multiply_stage<L, kWidth>(operands, coords_, exponents, to);
        release_stage<L, kWidth>(ring_.empty(stage), to, coords_.lane);
      });
    });
    if constexpr (L::kFormat == Format::mxfp4_fp8) exponents.restore<kWidth / 2>(sums);
    results.take(sums, gpu::expansion_factor(L::kFormat));
  }

  const Ring<C>& ring_;
  ThreadCoords coords_;
  RingCursor cursor_;
};

}  // namespace expertly::hopper::narrow
