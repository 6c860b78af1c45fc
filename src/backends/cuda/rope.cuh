// A RopeOp on heads whose widths are multiples of 16. A lane takes two runs of 8 elements, which hold both
// halves of 8 pairs. A head's bits do not depend on which kernel or warp takes it.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/rope.h"

namespace expertly::gpu {

constexpr int kLaneElements = 16;

// The cosines and sines of one position, in shared memory.
struct alignas(16) Rotations {
  static constexpr int kMax = 128;

  Rotation of_pair[kMax];

  __device__ void fill(const Rope& rope, int position) {
#pragma unroll 1
    for (int pair = static_cast<int>(threadIdx.x); pair < rope.width / 2;
         pair += static_cast<int>(blockDim.x))
      of_pair[pair] = rotation(rope, position, pair);
  }
};

inline bool rotates_in_runs(const RopeOp& op) {
  const auto fits = [](const RopeOp::Part& part) {
    return part.width % kLaneElements == 0 && part.width <= 32 * kLaneElements &&
           (part.x_stride | part.head_step | part.column) % 8 == 0 &&
           reinterpret_cast<uintptr_t>(part.x) % 16 == 0;
  };
  return fits(op.query) && fits(op.key) && fits(op.value) && op.key.heads == op.value.heads &&
         op.rope.width % kLaneElements == 0 && op.rope.width <= 2 * Rotations::kMax &&
         (op.query_width | op.cache.width) % 8 == 0;
}

struct RopeTarget {
  bf16* row = nullptr;
  int swizzle = 0;  // flips these bits of each column
};

struct HeadRange {
  int first, count;
};

// A head has 2 to the power of this many lanes.
__device__ __forceinline__ int lane_bits(const RopeOp::Part& part) {
  return 32 - __clz(part.width / kLaneElements - 1);
}

// Normalises, clips, rotates and stores a lane's runs. A whole warp calls it, and lanes with no target only
// help the others. All that does not need x comes before await_x(), to overlap the projection that makes x.
template <class Await>
__device__ __forceinline__ void rope_runs(const RopeOp& op, const RopeOp::Part& part,
                                          const Rotations& rotations, const bf16* x, RopeTarget y,
                                          const Await& await_x) {
  const int lanes = 1 << lane_bits(part);
  const int lane = WarpTeam::rank() & (lanes - 1);
  const bool active = y.row && kLaneElements * lane < part.width;
  const bool rotates = part.rotate && kLaneElements * lane < op.rope.width;
  const bool apart = rotates && !op.rope.interleaved;
  const int starts[2] = {apart ? 8 * lane : 16 * lane, apart ? 8 * lane + op.rope.width / 2 : 16 * lane + 8};

  struct alignas(16) Run {
    float at[8];
  };
  Run gains[2] = {};
  Rotation turns[8];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (active && part.norm) gains[r] = *reinterpret_cast<const Run*>(part.norm + starts[r]);
  }
#pragma unroll
  for (int pair = 0; pair < 8; ++pair) turns[pair] = rotations.of_pair[(rotates ? 8 * lane : 0) + pair];

  await_x();
  Run runs[2] = {};
  if (active) {
    load_bf16x8(x + starts[0], runs[0].at);
    load_bf16x8(x + starts[1], runs[1].at);
  }
  const auto element = [&](int i) -> float& { return runs[i / 8].at[i % 8]; };

  if (part.norm) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) squares = fmaf(element(i), element(i), squares);
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    const float inverse_rms = rsqrtf(fmaf(squares, __fdividef(1, static_cast<float>(part.width)), op.eps));
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) element(i) *= inverse_rms * gains[i / 8].at[i % 8];
  }
  if (!active) return;
  if (op.clip < Activation::kUnbounded) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) element(i) = max(min(element(i), op.clip), -op.clip);
  }

  const auto turn = [&](int pair, float& a, float& b) {
    const Rotation by = turns[pair];
    const float first = fmaf(a, by.cos, -__fmul_rn(b, by.sin));
    b = fmaf(b, by.cos, __fmul_rn(a, by.sin));
    a = first;
  };
  if (apart) {
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) turn(pair, element(pair), element(8 + pair));
  } else if (rotates) {
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) turn(pair, element(2 * pair), element(2 * pair + 1));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) store_bf16x8(y.row + ((part.column + starts[r]) ^ y.swizzle), runs[r].at);
}

// The thread block's warps share out some of a token's heads. A query or a cache entry goes to
// destination(is_query, head). Every thread calls await_inputs() once, as late as it can.
template <class Destination, class Await>
__device__ __forceinline__ void rope_token(const RopeOp& op, int token, const Rotations& rotations,
                                           HeadRange queries, HeadRange entries,
                                           const Destination& destination, const Await& await_inputs) {
  const auto warps_for = [](const RopeOp::Part& part, HeadRange heads) {
    return ceil_div(heads.count << lane_bits(part), 32);
  };
  const int query_end = warps_for(op.query, queries);
  const int key_end = query_end + warps_for(op.key, entries);
  const int end = key_end + warps_for(op.value, entries);
  const int warps = static_cast<int>(blockDim.x / 32);
#pragma unroll 1
  for (int task = static_cast<int>(threadIdx.x / 32); task < ::max(end, warps); task += warps) {
    const bool is_query = task < query_end;
    const RopeOp::Part& part = is_query ? op.query : task < key_end ? op.key : op.value;
    const HeadRange heads = is_query ? queries : entries;
    const int own_task = task - (is_query ? 0 : task < key_end ? query_end : key_end);
    const int index = (32 * own_task + WarpTeam::rank()) >> lane_bits(part);
    const int head = heads.first + index;
    rope_runs(op, part, rotations, part.x + token * part.x_stride + int64_t{head} * part.head_step,
              index < heads.count ? destination(is_query, head) : RopeTarget{}, [&] {
                if (task < warps) await_inputs();
              });
  }
}

}  // namespace expertly::gpu
