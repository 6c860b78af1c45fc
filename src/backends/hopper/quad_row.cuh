// Stores a row of a wgmma's outputs, straight from the registers of the four lanes that hold it.
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper {

// Rounds 128 BF16 values to FP8, with one scale. Each lane has two neighbours out of every eight. The whole
// warp must call.
struct QuadRow {
  static constexpr int kPairs = kScaleBlock / 8;

  const uint32_t* pairs;

  __device__ __forceinline__ float amax() const { return gpu::amax_of<4, kPairs>(pairs); }

  // Stores the codes from `begin`, a multiple of 32, to `end`, a multiple of 8. The lanes trade them, so that
  // each writes 8 neighbours.
  __device__ __forceinline__ void store(const gpu::Fp8Scale& scale, uint8_t* row, int lane, int end,
                                        int begin = 0) const {
    uint2* to = ptx::opaque(reinterpret_cast<uint2*>(row) + (lane & 3));
    const int own_end = end - 8 * (lane & 3);
    const bool upper = lane & 2;
    const bool odd = lane & 1;
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      const uint32_t first = round_two(scale, i);
      const uint32_t second = round_two(scale, i + 2);
      const uint32_t far = __shfl_xor_sync(gpu::kAllLanes, upper ? first : second, 2);
      const uint32_t low = upper ? far : first;
      const uint32_t high = upper ? second : far;
      const uint32_t own = __byte_perm(low, high, odd ? 0x7632 : 0x5410);
      const uint32_t near = __shfl_xor_sync(gpu::kAllLanes, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
      ptx::store_if(
          8 * i >= begin && 8 * i < own_end, to + i,
          {__byte_perm(own, near, odd ? 0x1054 : 0x5410), __byte_perm(own, near, odd ? 0x3276 : 0x7632)});
    }
  }

 private:
  __device__ __forceinline__ uint32_t round_two(const gpu::Fp8Scale& scale, int i) const {
    const float values[] = {__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xFFFF0000),
                            __uint_as_float(pairs[i + 1] << 16), __uint_as_float(pairs[i + 1] & 0xFFFF0000)};
    return scale.round_four(values);
  }
};

// A lane has a BF16 pair from each of two runs of 8 outputs. Neighbouring lanes trade one, so that each
// stores four adjacent outputs, and a quad a whole sector.
struct QuadSector {
  __device__ static int offset(uint32_t lane) { return (lane % 2 ? 8 : 0) + (lane & 2) * 2; }

  __device__ __forceinline__ static uint2 trade(uint32_t low, uint32_t high, uint32_t lane) {
    const bool odd = lane % 2;
    const uint32_t other = __shfl_xor_sync(gpu::kAllLanes, odd ? low : high, 1);
    return {odd ? other : low, odd ? high : other};
  }
};

}  // namespace expertly::hopper
