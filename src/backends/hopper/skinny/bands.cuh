// How a thread block finds its share of a problem: its bands, and the rows of x and y for each of their
// columns.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/choose.cuh"
#include "backends/hopper/head_start.cuh"
#include "backends/hopper/skinny/block.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::skinny {

// A dense problem's block has one band, or none. It syncs the block.
__device__ __forceinline__ void list_dense_band(const Problem& problem, SharedMemory memory) {
  const int thread = gpu::BlockTeam::rank();
  const int block = static_cast<int>(blockIdx.x) - problem.first_block;
  const int token_tile = small_quotient(block, problem.row_blocks);
  const int first_token = token_tile * problem.band_tokens;
  const int first_tile = (block - token_tile * problem.row_blocks) * problem.block_tiles;
  const int tokens = ::min(problem.band_tokens, problem.gemm.tokens - first_token);
  const auto row = static_cast<uint16_t>(first_token + thread);
  if (thread < tokens) memory.at<Rows>(problem.rows)[thread] = {row, row};
  if (thread == 0) {
    *memory.at<Band>(problem.bands) = {0, first_tile,
                                       ::min(problem.block_tiles, problem.row_tiles - first_tile), 0,
                                       static_cast<int16_t>(tokens)};
    memory.header().listed = tokens > 0 ? 1 << 16 | tokens : 0;
  }
  __syncthreads();
}

// A counting sort of the pairs by expert, which every block repeats. The chosen experts' tiles form one list,
// and each block takes an equal run of it. A block has all of an expert's tokens for its rows, so it may put
// them in any order.
template <int kExperts>
class PairSort {
 public:
  // It syncs the block.
  __device__ PairSort(const Params& params, SharedMemory memory)
      : params_(params), problem_(params.problems[0]), memory_(memory) {
#pragma unroll 1
    for (int e = thread(); e < experts(); e += kThreads) counts()[e] = 0;
    if (thread() == 0) memory.header().listed = 0;
    __syncthreads();
  }

  // The whole block must call. It calls wake() before it reads the routing.
  template <class Wake>
  __device__ __forceinline__ void list_bands(const Wake& wake) const {
    count_pairs(wake);
    __syncthreads();

    // Number the bands of all blocks.
    int own = 0;
#pragma unroll 1
    for (int e = thread(); e < experts(); e += kThreads) own += bands_for(counts()[e]);
    int earlier = gpu::sum_of_earlier_lanes(own);
    Header& header = memory_.header();
    if (lane() == 31) header.warp_bands[thread() / 32] = earlier + own;
    __syncthreads();
    const int of_warp = lane() < kThreads / 32 ? header.warp_bands[lane()] : 0;
    const uint32_t tiles = __reduce_add_sync(gpu::kAllLanes, of_warp) * problem_.row_tiles;
    earlier += __reduce_add_sync(gpu::kAllLanes, lane() < thread() / 32 ? of_warp : 0);

    // Keep the part of each expert that lies in this block's run.
    const auto begin = static_cast<int>(__umulhi(2 * tiles, share_before(blockIdx.x)));
    const auto end = static_cast<int>(__umulhi(2 * tiles, share_before(blockIdx.x + 1)));
#pragma unroll 1
    for (int e = thread(); e < experts(); e += kThreads) {
      const int tokens = counts()[e];
      const int bands = bands_for(tokens);
      const auto row_tile = [&](int tile) {
        const int inside = ::min(::max(tile - earlier * problem_.row_tiles, 0), bands * problem_.row_tiles);
        if (bands > 1) [[unlikely]]
          return inside / bands;
        return inside;
      };
      counts()[e] = add_bands(e, tokens, row_tile(begin), row_tile(end));
      earlier += bands;
    }
    __syncthreads();
  }

  // The consumers call this after list_bands().
  __device__ __forceinline__ void list_rows() const {
#pragma unroll 1
    for (int pair = thread(); pair < problem_.gemm.tokens; pair += kConsumers) {
      const int column = ids()[pair] < 0 ? kElsewhere : atomicAdd(counts() + ids()[pair], 1);
      const Rows rows{static_cast<uint16_t>(small_quotient(pair, problem_.pairs_per_row)),
                      static_cast<uint16_t>(pair)};
      if (column >= 0) memory_.at<Rows>(problem_.rows)[column] = rows;
    }
    sync_consumers();
  }

 private:
  static constexpr int kElsewhere = INT32_MIN;  // the column of another block's pair

  __device__ static int thread() { return gpu::BlockTeam::rank(); }
  __device__ int experts() const { return problem_.gemm.weights.experts; }
  __device__ int16_t* ids() const { return memory_.at<int16_t>(problem_.ids); }
  // Each expert's number of pairs, and then the column of its next one.
  __device__ int* counts() const { return memory_.at<int>(problem_.counts); }
  // In units of 2^-31. After the last block, it is a little over 1.
  __device__ uint32_t share_before(uint32_t block) const { return block * problem_.block_share; }
  __device__ int bands_for(int tokens) const {
    return small_quotient(tokens + problem_.band_tokens - 1, problem_.band_tokens);
  }

  template <class Wake>
  __device__ __forceinline__ void count_pairs(const Wake& wake) const {
    const RouteOp& route = params_.route;
    const auto count = [&](int pair, int id) {
      const bool in_range = id >= 0 && id < experts();
      ids()[pair] = static_cast<int16_t>(in_range ? id : -1);
      if (in_range) atomicAdd(counts() + id, 1);
    };
    if (params_.logits) {
      Chooser<kExperts> chooser(route);
      wake();
#pragma unroll 1
      for (int token = uniform(thread() / 32); token < route.tokens; token += kThreads / 32) {
        const int id =
            chooser.choose(reinterpret_cast<const float2*>(params_.logits) + token * route.router.rows);
        if (lane() < route.rule.top_k) {
          prefetch(params_.head_start, id);
          count(token * route.rule.top_k + lane(), id);
        }
      }
    } else {
      wake();
#pragma unroll 1
      for (int pair = thread(); pair < problem_.gemm.tokens; pair += kThreads)
        count(pair, __ldcg(route.ids + pair));
    }
  }

  // Returns the expert's first column.
  __device__ __forceinline__ int add_bands(int expert, int tokens, int first_tile, int end_tile) const {
    if (first_tile == end_tile) return kElsewhere;
    const int listed = atomicAdd(&memory_.header().listed, bands_for(tokens) << 16 | tokens);
    const int first_column = listed & 0xFFFF;
    Band* band = memory_.at<Band>(problem_.bands) + (listed >> 16);
#pragma unroll 1
    for (int done = 0; done < tokens; done += problem_.band_tokens) {
      *band++ = {expert, first_tile, end_tile - first_tile, static_cast<int16_t>(first_column + done),
                 static_cast<int16_t>(::min(problem_.band_tokens, tokens - done))};
    }
    return first_column;
  }

  const Params& params_;
  const Problem& problem_;
  SharedMemory memory_;
};

}  // namespace expertly::hopper::skinny
