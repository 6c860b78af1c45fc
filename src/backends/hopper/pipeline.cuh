// The ring of shared-memory stages between the producer warpgroup and the consumers.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/plans.h"
#include "backends/cuda/teams.cuh"
#include "backends/hopper/tiles.h"
#include "backends/ptx/sync.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

constexpr int kGroupThreads = 128;
constexpr int kMmasInBlock = kBlockBytes / 32;
constexpr int kStagedTokens = 64;

// The ids of the named barriers in the GEMM and mega kernels.
enum class GemmBarrier : uint8_t {
  staging = 2,  // and the next: one for each consumer warpgroup
  producer = 6,
  tokens_quantized = 7,  // only in the GEMM kernel
  consumers = 7,         // only in the mega kernel
  warp_pair = 8,         // and the next three: only in the large FP8 tile
};

// A consumer thread's warpgroup, its warp in that, and its lane.
struct ThreadCoords {
  int group, warp, lane;
};

using gpu::uniform;

// Integer division in floating point: exact for numbers below 2^16, in a fraction of the instructions.
__device__ __forceinline__ int small_quotient(int number, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(number) + 0.5F, static_cast<float>(divisor)));
}

// An mbarrier in shared memory. A waiter names the phase that it waits for by its parity.
class Barrier {
 public:
  __device__ void init(int arrivals) { cuda::ptx::mbarrier_init(&word_, arrivals); }

  __device__ void arrive_as_warp(int lane) {
    __syncwarp();
    if (lane == 0) cuda::ptx::mbarrier_arrive(&word_);
  }

  // One thread stands in for several.
  __device__ void arrive_for(uint32_t arrivals) { cuda::ptx::mbarrier_arrive(&word_, arrivals); }

  __device__ void arrive_if(bool wanted) { ptx::mbarrier_arrive_if(wanted, ptx::shared_address(this)); }

  // An arrival does not wait for the warp's loads from shared memory, and ptxas moves it ahead of their uses,
  // so TMA could refill a stage under them. This one waits for `loaded`, which must be made from them.
  __device__ void arrive_after(uint32_t loaded, int lane) {
    const uint32_t never_zero = cuda::ptx::get_sreg_dynamic_smem_size();  // which the compiler cannot know
    __syncwarp();
    arrive_if((lane == 0) & ((loaded | never_zero) != 0));
  }

  // Arrives as a warp, here and in each other block of the cluster.
  __device__ void arrive_in_cluster(int blocks, int lane) {
    __syncwarp();
    if (lane < blocks) ptx::mbarrier_arrive_in_cluster(ptx::cluster_address(lane, this));
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::shared_address(this), bytes);
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&word_); }

  // Waits for a while, and says whether the phase has ended.
  __device__ bool try_wait(uint32_t parity) { return cuda::ptx::mbarrier_try_wait_parity(&word_, parity); }

  // The same without waiting.
  __device__ bool has_ended(uint32_t parity) { return cuda::ptx::mbarrier_test_wait_parity(&word_, parity); }

  __device__ void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&word_, parity)) {
    }
  }

  // Waits with a limit, as an error is better than a hung GPU. The producer waits so for every stage to come
  // back, which bounds the consumers' waits too; a trap of their own would make ptxas ignore their register
  // budget.
  __device__ void wait_or_trap(uint32_t parity) {
    for (uint32_t tries = 0; !cuda::ptx::mbarrier_try_wait_parity(&word_, parity);) {
      if (++tries == 1U << 26) __trap();
    }
  }

 private:
  uint64_t word_;
};

// A stage of the ring and its barriers' phase. It carries on from tile to tile, so the ring never drains.
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

template <int kStages>
struct Cursor : RingCursor {
  __device__ void advance() { RingCursor::advance(kStages); }
};

// One GEMM, as the kernels take it.
struct GemmParams {
  CUtensorMap map;
  CUtensorMap token_map;
  gpu::Gemm gemm;
  gpu::Schedule schedule;
  int blocks;   // blocks of columns in all of K
  int k_tiles;  // each fills one stage
  uint64_t cache_policy;
  bool maps_tokens = false;  // the tokens need no gathering, so TMA fetches them too
  bool fits_in_cache;        // weights that the ring has no room for yet may be prefetched into L2
};

constexpr int block_token_bytes(const TileShape& shape) { return shape.tokens * kBlockBytes; }
constexpr int block_weight_bytes(Format format, const TileShape& shape) {
  return is_four_bit(format)
             ? shape.rows / Atom::kRows * block_cols(format) / Atom::kCols * Atom::bytes(format)
             : shape.rows * kBlockBytes;
}
constexpr int block_bytes(Format format, Form form) {
  return block_token_bytes(tile_shape(format, form)) + block_weight_bytes(format, tile_shape(format, form));
}

// A thread block's shared memory and its division of labour. It is cut for one format and form, and its
// stages also hold BF16 tiles, up to the medium form.
template <Format kFormat, Form kForm>
struct Ring {
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kStages = kShape.stages;
  static constexpr int kBlocksPerSm = kShape.blocks_per_sm;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kStageBytes = round_up(
      max(kShape.blocks * block_bytes(kFormat, kForm), block_bytes(Format::bf16, min(kForm, Form::medium))),
      1024);
  static constexpr bool kWide = kShape.rows > 64 * kGroups;
  static constexpr bool kLarge = kForm == Form::large;
  static constexpr bool kStaged = kForm == Form::medium;

  // Where registers are short, the producer hands some of its own to the consumers. An SM has 512 for each
  // thread of a warpgroup.
  static constexpr bool kMovesRegisters = kThreads * kBlocksPerSm != 512;
  static constexpr int kProducerRegisters = kWide ? 40 : kBlocksPerSm > 1 ? 48 : 72;
  static constexpr int kConsumerRegisters =
      (512 / kBlocksPerSm / (kGroups + 1) / 8 * 8 * (kGroups + 1) - kProducerRegisters) / kGroups;

  uint8_t stages[kStages][kStageBytes];                        // tokens, then weights
  bf16 outputs[kGroups][kStaged ? kStagedTokens : 1][64 + 8];  // padded to spread over the banks
  alignas(16) float token_scales[kStages][kShape.blocks][takes_fp8_tokens(kFormat) ? kShape.tokens : 2];
  alignas(16) float2 weight_scales[kStages][kShape.blocks][kGroups];  // gate and up, or the same scale twice
  Barrier full[kStages], empty[kStages];

  // All threads call init(), and then __syncthreads().
  __device__ void init() {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(kGroupThreads + 1);
        empty[stage].init(4 * kGroups);
      }
      cuda::ptx::fence_proxy_async();
    }
    // Scales of 1 stay in place for the FP8 formats that have no block scales.
    if (is_fp8(kFormat) && threadIdx.x < sizeof weight_scales / sizeof(float2))
      weight_scales[0][0][threadIdx.x] = {1, 1};
  }

  // A consumer warp calls this once it has read all that it needs of a stage.
  __device__ void release(int stage, int lane) { empty[stage].arrive_as_warp(lane); }
};

// Where a warpgroup finds its operands in a stage.
struct Operands {
  const uint8_t* tokens;
  const uint8_t* weights;  // its own 64 rows
  const float* token_scales;
  const float2* weight_scales;  // its own, of the first block
};

// Token scales are ordered so that one 16-byte read gives a thread those of its next four columns.
__device__ constexpr int scale_index(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// The compile-time shape of tiles of one format and form, in the ring `Host`.
template <Format kWeightFormat, Form kForm, class Host = Ring<kWeightFormat, kForm>>
struct Config {
  using Shared = Host;
  static constexpr Format kFormat = kWeightFormat;
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kTokenMultiple = kShape.token_multiple;
  static constexpr int kBlocks = min(kShape.blocks, Host::kStageBytes / block_bytes(kFormat, kForm));
  static constexpr int kStages = Host::kStages;
  static constexpr int kTokenBytes = kBlocks * block_token_bytes(kShape);
  static constexpr int kWeightBytes = kBlocks * block_weight_bytes(kFormat, kShape);
  static constexpr bool kFp8Tokens = takes_fp8_tokens(kFormat);
  static constexpr bool kFourBit = is_four_bit(kFormat);
  static constexpr bool kWide = kRows > 64 * kGroups;
  static_assert(kGroups == Host::kGroups && kBlocks > 0);

  __device__ static const uint8_t* tokens(const Shared& shared, int stage) { return shared.stages[stage]; }
  __device__ static const uint8_t* weights(const Shared& shared, int stage) {
    return shared.stages[stage] + kTokenBytes;
  }

  // In bytes: from one run of 8 tokens to the next, and from one block of columns to the next.
  static constexpr int kRunPitch = 8 * kBlockBytes;
  static constexpr int kTokenPitch = kTokens * kBlockBytes;
  static constexpr int kWeightPitch = kRows * kBlockBytes;

  __device__ static Operands operands(const Shared& shared, int stage, int group) {
    const int group_bytes = kFourBit ? kWeightBytes / kGroups : 64 * kBlockBytes;
    return {tokens(shared, stage), weights(shared, stage) + group * group_bytes,
            shared.token_scales[stage][0], shared.weight_scales[stage][0] + group};
  }

  // Gate and up rows come in pairs, so a gated tile covers half as many outputs.
  EX_HD static int outputs(const gpu::Gemm& gemm) { return gemm.weights.parts > 1 ? kRows / 2 : kRows; }
  __device__ static int first_output(const gpu::Gemm& gemm, const gpu::Tile& tile) {
    return tile.row_tile * outputs(gemm);
  }
};

}  // namespace expertly::hopper
