// The grouped GEMM as a kernel of its own. A dense layer is the case of one expert.
#include "backends/hopper/gemm.h"

#include "backends/cuda/dispatch.cuh"
#include "backends/hopper/block.cuh"

namespace expertly::hopper {
namespace {

template <class Shared>
struct GemmMemory : Shared {
  gpu::Tile tiles[Shared::kStages];  // with a tile's first stage; one with no tokens ends the work
  int claims[2];
};

// The next tile from the queue.
template <class Shared>
__device__ __forceinline__ int claim(GemmMemory<Shared>& memory, int* queue, int turn) {
  if (loader_thread() == 0) memory.claims[turn] = atomicAdd(queue, 1);
  Loader<Shared>::meet();
  return uniform(memory.claims[turn]);
}

// Calls body(tile) for this thread block's share of the tiles.
//
// Large routed tiles differ in cost, so blocks with fixed shares would drift apart until those that read
// the same weights no longer met in L2. They take each next tile from a queue instead.
template <class C, class Body>
__device__ __forceinline__ void for_own_tiles(const gpu::Schedule& schedule,
                                              GemmMemory<typename C::Shared>& memory, const Body& body) {
  const bool queued = C::kGroups > 1 && schedule.routed.bands;
  const int tiles = schedule.tiles();
  const int grid = static_cast<int>(gridDim.x);
  const int busy = queued ? ::min(tiles, grid) : gpu::Schedule::busy_blocks(tiles, grid);
  int index = static_cast<int>(blockIdx.x);
  if (index >= busy) return;
  gpu::Band band = schedule.band_of(index);
  for (int turn = 0; index < tiles; turn ^= 1) {
    const gpu::Tile tile = schedule.tile(index, band);
    if (!queued) {
      index += busy;
      band = schedule.band_of(::min(index, tiles - 1));  // a tile ahead, so that nobody waits for it
    }
    body(tile);
    if (queued) {
      index = busy + claim(memory, schedule.routed.claimed, turn);
      band = schedule.band_of(::min(index, tiles - 1));
    }
  }
}

// Every block writes the same bytes, and then reads back what it knows to be there.
template <class C>
__device__ __forceinline__ void make_own_tokens(const gpu::QuantizeOp& op, bool loads) {
  if constexpr (C::kFp8Tokens && C::kGroups == 1) {
    if (op.rows == 0) return;
    for (int share = 0; share * (C::Shared::kThreads / gpu::kQuantizeLanes) < op.groups(); ++share)
      gpu::quantize_share(gpu::BlockTeam{}, op, share);
    if (loads) {
      asm volatile("bar.sync 7, %0;" ::"n"(C::Shared::kThreads) : "memory");
    } else {
      asm volatile("bar.arrive 7, %0;" ::"n"(C::Shared::kThreads) : "memory");
    }
  }
}

template <class C>
__global__ void __launch_bounds__(C::Shared::kThreads, C::Shared::kResidents)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  using Shared = typename C::Shared;
  auto& memory = block_memory<GemmMemory<Shared>>();
  if (threadIdx.x == 0) prefetch_map(params.map);
  if (threadIdx.x == 0 && params.maps_tokens) prefetch_map(params.token_map);
  memory.init();
  __syncthreads();
  // Admitting the successor only after the routing is what lets the second product read it early.
  if (params.schedule.routed.given() && !params.gemm.routed_earlier) gpu::grid_dependency_wait();
  gpu::launch_dependents();

  const auto load = [&](Loader<Shared>& loader) {
    bool ready = false;
    const auto await_tokens = [&] {
      gpu::grid_dependency_wait();
      make_own_tokens<C>(params.gemm.quantize, true);
    };
    for_own_tiles<C>(params.schedule, memory, [&](const gpu::Tile& tile) {
      loader.template load<C>(
          params, tile, ready, [&](int stage) { memory.tiles[stage] = tile; }, await_tokens);
      ready = true;
    });
    if (!ready) await_tokens();  // a block with no tiles too: later kernels count on it
    loader.finish([&](int stage) { memory.tiles[stage].tokens = 0; });
  };
  const auto multiply = [&](Seat seat) {
    make_own_tokens<C>(params.gemm.quantize, false);
    for (Cursor<C::kStages> cursor;;) {
      memory.full[cursor.stage].wait(cursor.parity);
      gpu::Tile tile = memory.tiles[cursor.stage];
      tile.tokens = uniform(tile.tokens);
      if (tile.tokens == 0) break;
      run_tile<C>(params, memory, cursor, seat, tile);
    }
  };
  take_roles<Shared>(memory, load, multiply);
}

constexpr int kLongTileSteps = 20;

template <class C>
void launch_as(const gpu::Gemm& gemm, int tile_tokens, Stream stream) {
  using Shared = typename C::Shared;
  GemmParams params = describe_product<C>(gemm, tile_tokens);
  const int64_t token_tiles = params.schedule.most_token_tiles();
  params.maps_tokens = C::kGroups > 1 && gemm.tokens >= kBoxTokens * token_tiles / 2 &&
                       tile_tokens >= kBoxTokens && !gemm.x.rows && !gemm.x.repeated && gemm.x.step == 0 &&
                       gemm.x.stride > 0;
  if (params.maps_tokens) {
    constexpr int kSize = C::kFp8Tokens ? 1 : 2;
    params.token_map = map_tokens(gemm.x.data, gemm.tokens, gemm.weights.cols * kSize, gemm.x.stride * kSize);
  }
  const int64_t most_tiles = token_tiles * params.schedule.row_tiles;
  const dim3 blocks(min<int64_t>(most_tiles, multiprocessor_count() * Shared::kResidents));
  // An SM reads only about twice its share of HBM. A few long tiles claim over half its shared memory, so
  // that each gets an SM to itself.
  const bool spread = most_tiles <= multiprocessor_count() && params.steps >= kLongTileSteps;
  const size_t shared_bytes = max<size_t>(sizeof(GemmMemory<Shared>), spread ? 115 << 10 : 0);
  gpu::launch(gemm_kernel<C>, {blocks, Shared::kThreads, shared_bytes}, stream, params);
}

}  // namespace

template <Format kFormat>
void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) {
  constexpr Form kLargest = kFormat == Format::mxfp4_fp8 ? Form::medium : Form::large;  // its two are alike
  with_form(static_cast<Form>(tiling.id), [&]<Form kForm> {
    launch_as<Config<kFormat, min(kForm, kLargest)>>(gemm, tiling.tile_tokens, stream);
  });
}

template void launch_gemm<Format::EX_KERNEL_FORMAT>(const gpu::Gemm&, const gpu::Tiling&, Stream);

}  // namespace expertly::hopper
