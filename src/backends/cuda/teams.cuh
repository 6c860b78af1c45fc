// The GPU's two teams, a warp and a thread block. A team is like a cooperative group, and core/team.h has its
// interface. Reductions add in the same order every time.
#pragma once

#include "backends/ptx/registers.cuh"
#include "core/common.h"

namespace expertly::gpu {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

// The first lane's value. The shuffle tells the compiler that a whole warp has it, and so takes the same
// branches. It can then stay in a uniform register, and is not derived again.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// A butterfly reduction over each run of kLanes lanes. Every lane gets its run's result.
template <int kLanes, class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, const Combine& combine, unsigned callers = kAllLanes) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(callers, value, distance));
  }
  return value;
}

template <int kLanes>
__device__ __forceinline__ float max_of_lanes(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int kLanes, class T>
__device__ __forceinline__ T sum_of_lanes(T value) {
  return reduce_lanes<kLanes>(value, [](T a, T b) { return a + b; });
}

// An exclusive prefix sum over the warp.
__device__ __forceinline__ int sum_of_earlier_lanes(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += below;
  }
  return sum - value;
}

// The lane, made opaque so that what follows from it is not kept in registers through every loop.
__device__ __forceinline__ int opaque_lane() { return static_cast<int>(ptx::opaque(threadIdx.x) % 32); }

struct WarpTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int size() { return 32; }
  __device__ static void sync() { __syncwarp(); }

  __device__ static float max(float value) { return max_of_lanes<32>(value); }
  __device__ static uint64_t max(uint64_t value) {
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(value >> 32));
    return uint64_t{high} << 32 |
           __reduce_max_sync(kAllLanes, value >> 32 == high ? static_cast<uint32_t>(value) : 0U);
  }
  template <class T>
  __device__ static T sum(T value) {
    return sum_of_lanes<32>(value);
  }
};

struct BlockTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static void sync() { __syncthreads(); }

  template <class T>
  __device__ static T max(T value) {
    const T own = WarpTeam::max(value);
    return WarpTeam::max(from_each_warp(own, own));
  }
  template <class T>
  __device__ static T sum(T value) {
    return WarpTeam::sum(from_each_warp(WarpTeam::sum(value), T{0}));
  }

  __device__ static void add(uint64_t* total, uint64_t value) {
    if (value != 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
  }
  __device__ static void raise(float* maximum, float value) {
    if (rank() == 0) atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(value));
  }

 private:
  // Lane w gets warp w's value, and the spare lanes get `neutral`.
  template <class T>
  __device__ static T from_each_warp(T value, T neutral) {
    __shared__ T values[32];
    sync();
    if (WarpTeam::rank() == 0) values[rank() / 32] = value;
    sync();
    return WarpTeam::rank() < size() / 32 ? values[WarpTeam::rank()] : neutral;
  }
};

}  // namespace expertly::gpu
