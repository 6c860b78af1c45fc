// A consumer warpgroup for dense FP8 tiles of 64 tokens, which are its A operand. A thread then has two token
// scales for a block rather than 16. Reading so many would take shared memory's time from the products.
#pragma once

#include "backends/cuda/row_affine.cuh"
#include "backends/hopper/narrow/ring.cuh"
#include "backends/hopper/quad_row.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::narrow {

// It does what Consumer does, for one matrix with Outputs::plain.
template <class C>
class TransposedConsumer {
 public:
  __device__ TransposedConsumer(const Ring<C>& ring, int warp)
      : ring_(ring), coords_{warp / 4 - 1, warp % 4, lane()} {}

  template <class Row>
  __device__ __forceinline__ void run(const Tile& tile, const Row& y_row) {
    // Sums 4j and 4j + 1 are the thread's first token's, for two of the j-th 8 rows. The next two are those
    // of the token 8 further on.
    float sums[kUnitRows / 2] = {};
    const bool has_unit = coords_.group < tile.units;
#pragma unroll 1
    for (int left = tile.tokens > 0 ? tile.problem.k_tiles : 0; left > 0; --left) {
      ring_.full(cursor_.stage).wait(cursor_.parity);
      if (has_unit) add_stage(sums);
      ring_.empty(cursor_.stage).arrive_as_warp(coords_.lane);
      cursor_.advance(ring_.shape.stages);
    }
    if (has_unit) store(tile, sums, y_row);
  }

 private:
  __device__ int own_token(int half) const { return 16 * coords_.warp + 8 * half + coords_.lane / 4; }

  // The first block is added while the second is multiplied.
  __device__ __forceinline__ void add_stage(float (&sums)[kUnitRows / 2]) const {
    static_assert(C::kBlocks == 2);
    const ptx::SharedTile tokens(ring_.tokens(cursor_.stage), C::kRunPitch);
    const ptx::SharedTile weights(ring_.weights(cursor_.stage) + coords_.group * C::kUnitBytes);
    const auto& scales = ring_.scales(cursor_.stage);
    float partial[2][kUnitRows / 2], products[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      products[i / 2][i % 2] =
          scales.of_weights[i / 2][coords_.group].x * scales.of_tokens[i / 2][scale_index(own_token(i % 2))];
    }
    ptx::pin<kUnitRows>(partial[0]);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      ptx::wgmma_start([&] {
#pragma unroll
        for (int k = 0; k < kMmasInBlock; ++k)
          ptx::Wgmma<kUnitRows>::fp8(partial[block], tokens.at(block * C::kTokenPitch + 32 * k),
                                     weights.at(block * C::kWeightPitch + 32 * k), k > 0);
      });
    }
    const auto add = [&](int block) {
      ptx::pin<kUnitRows / 2>(partial[block]);
#pragma unroll
      for (int i = 0; i < kUnitRows / 2; ++i)
        sums[i] = fmaf(partial[block][i], products[block][i / 2 % 2], sums[i]);
      ptx::pin<kUnitRows / 2>(sums);
    };
    ptx::wgmma_wait<1>();
    add(0);
    ptx::wgmma_wait<0>();
    add(1);
  }

  template <class Row>
  __device__ __forceinline__ void store(const Tile& tile, float (&sums)[kUnitRows / 2],
                                        const Row& y_row) const {
    const gpu::Gemm& gemm = tile.problem.gemm;
    const int first = (tile.first_unit + coords_.group) * kUnitRows;
    const uint32_t in_quad = coords_.lane % 4;
    if (gemm.has_affines()) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kUnitRows / 2; i += i % 2 ? 3 : 1) {
        const auto row = gpu::RowAffine::of(gemm, tile.expert, 0, first + 2 * i - i % 2 + 2 * in_quad);
        row.apply(sums[i]);
        row.apply(sums[i + 2]);
      }
    }
    const int output = first + QuadSector::offset(coords_.lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bf16* y = static_cast<bf16*>(gemm.y.data) + y_row(own_token(half)) * gemm.y.stride + output;
      const int wanted = own_token(half) < tile.tokens ? gemm.weights.rows - output : 0;
#pragma unroll
      for (int row = 0; row < kUnitRows; row += 16) {
        const float* own = sums + row / 2 + 2 * half;
        const uint32_t low = gpu::pack_bf16(own[0], own[1]), high = gpu::pack_bf16(own[4], own[5]);
        ptx::store_if(row < wanted, reinterpret_cast<uint2*>(y + row),
                      QuadSector::trade(low, high, coords_.lane));
      }
    }
  }

  const Ring<C>& ring_;
  ThreadCoords coords_;
  RingCursor cursor_;
};

}  // namespace expertly::hopper::narrow
