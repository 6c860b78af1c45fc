// What the warps of a thread block share: its memory, and the order of its work.
#pragma once

#include "backends/hopper/chain.cuh"
#include "backends/hopper/skinny/params.h"
#include "backends/ptx/sync.cuh"

namespace expertly::hopper::skinny {

struct SharedMemory : SharedBytes {
  using SharedBytes::SharedBytes;

  __device__ Header& header() const { return *at<Header>(kHeaderAt); }
  __device__ volatile Progress& progress() const { return header().progress; }
  __device__ Barrier& full(int group, int stage) const {
    return reinterpret_cast<Barrier&>(header().full[group][stage]);
  }
  __device__ Barrier& empty(int stage) const { return reinterpret_cast<Barrier&>(header().empty[stage]); }
};

// The ids of the kernel's named barriers.
enum class SkinnyBarrier : uint8_t { consumers = 1 };

__device__ __forceinline__ void sync_consumers() {
  ptx::named_barrier_sync<kConsumers>(SkinnyBarrier::consumers);
}

__device__ __forceinline__ int lane() { return gpu::opaque_lane(); }

struct Tile {
  int expert, first_output, first_column, tokens;
};

// Bands whose tokens are in shared memory together. Their tiles go in rounds, with one for each warpgroup,
// and a round's tiles take turns in the ring.
struct Segment {
  const Problem& problem;
  SharedMemory memory;
  int first_band, first_column, columns, tiles;

  __device__ bool is_first() const { return first_band == 0; }

  __device__ Tile tile(int index) const {
    const Band* next = memory.at<Band>(problem.bands) + first_band;
    Band band = *next;
    for (; index >= band.tiles; band = *++next) index -= band.tiles;
    return {band.expert, (band.first_row_tile + index) * problem.tile_outputs,
            band.first_column - first_column, band.tokens};
  }
  __device__ uint32_t x_row(int column) const {
    return memory.at<Rows>(problem.rows)[first_column + column].x;
  }
  __device__ uint32_t y_row(int column) const {
    return memory.at<Rows>(problem.rows)[first_column + column].y;
  }
};

template <class Body>
__device__ __forceinline__ void for_each_segment(const Problem& problem, SharedMemory memory,
                                                 const Body& body) {
  const Band* bands = memory.at<Band>(problem.bands);
  const int count = uniform(memory.header().listed >> 16);
#pragma unroll 1
  for (int next = 0, first_column = 0; next < count;) {
    // A lane looks at each of the next bands. Their columns follow one another.
    const int own = next + lane();
    const Band band = bands[::min(own, count - 1)];
    const int end = band.first_column + band.tokens - first_column;
    const bool fits = own < count && end <= problem.columns;
    const int columns = __reduce_max_sync(gpu::kAllLanes, fits ? end : 0);
    const int tiles = __reduce_add_sync(gpu::kAllLanes, fits ? band.tiles : 0);
    const Segment segment{problem, memory, next, first_column, columns, tiles};
    next += __reduce_add_sync(gpu::kAllLanes, int{fits});
    first_column += segment.columns;
    body(segment);
  }
}

}  // namespace expertly::hopper::skinny
