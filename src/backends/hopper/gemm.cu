// The grouped GEMM as a kernel of its own. A dense layer is the case of one expert.
#include "backends/hopper/gemm.h"

#include "backends/cuda/dispatch.cuh"
#include "backends/hopper/block.cuh"
#include "backends/hopper/large.cuh"
#include "backends/hopper/wide.cuh"
#include "backends/ptx/sync.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {
namespace {

template <class Shared>
struct TileRing : Shared {
  gpu::Tile tiles[Shared::kStages];  // sent with a tile's first stage; one with no tokens ends the work
  int claims[2];
};

template <class Shared>
using GemmMemory =
    std::conditional_t<Shared::kWide, WideMemory<TileRing<Shared>>,
                       std::conditional_t<Shared::kLarge, LargeMemory<TileRing<Shared>>, TileRing<Shared>>>;

// Passes the number that the first producer thread drew to all the others. `turn` alternates, so a slow warp
// can still read the last one.
template <class Shared>
__device__ __forceinline__ int share(TileRing<Shared>& memory, int number, int turn) {
  if (producer_thread() == 0) memory.claims[turn] = number;
  Producer<Shared>::sync();
  return uniform(memory.claims[turn]);
}

// Calls body(tile, near_end) for this thread block's share of the tiles. The body calls near_end() once, to
// ask for the next.
//
// Large routed tiles differ in cost, so blocks with fixed shares would drift apart until those that read the
// same weights no longer met in L2. They take each next tile from a queue instead. On an H100, DeepSeek-V3's
// FP8 layer at 16,384 tokens took 20.4 ms with fixed shares, and 12.4 with the queue.
//
// The last of the wide tiles go out in halves, so that the blocks finish closer together.
template <class C, class Body>
__device__ __forceinline__ void for_own_tiles(const gpu::Schedule& schedule,
                                              TileRing<typename C::Shared>& memory, const Body& body) {
  const bool queued = C::kGroups > 1 && schedule.routed.bands;
  const int tiles = schedule.tiles();
  const int grid = static_cast<int>(gridDim.x);
  const int halved = C::kWide && queued && tiles > grid ? grid / 2 : 0;
  const int tasks = tiles + halved;
  const auto tile_of = [&](int task) {
    if constexpr (C::kWide) task -= ::max(task + halved - tiles + 1, 0) / 2;
    return ::min(task, tiles - 1);
  };
  const int busy = queued ? ::min(tiles, grid) : gpu::Schedule::busy_blocks(tiles, grid);
  int task = static_cast<int>(blockIdx.x);
  if (task >= busy) return;
  gpu::Band band = schedule.band_of(tile_of(task));
  for (int turn = 0; task < tasks; turn ^= 1) {
    gpu::Tile tile = schedule.tile(tile_of(task), band);
    if (const int half = task + halved - tiles; C::kWide && half >= 0) {
      const int skipped = half % 2 * C::kTokens / 2;
      tile.first_token += skipped;
      tile.tokens = ::min(tile.tokens - skipped, C::kTokens / 2);
    }
    if (!queued) {
      task += busy;
      band = schedule.band_of(tile_of(task));  // a tile ahead, so that nobody waits for it
    }
    int drawn = 0;
    const auto draw = [&] { ptx::draw_if(queued && producer_thread() == 0, schedule.routed.claimed, drawn); };
    if (!C::kWide || tile.tokens > 0) {
      body(tile, draw);
    } else {
      draw();  // the second half of a short tile is empty
    }
    if (queued) {
      task = busy + share(memory, drawn, turn);
      band = schedule.band_of(tile_of(task));
    }
  }
}

// Quantises a few tokens in the GEMM itself. Every block writes the same bytes, so its producer needs to wait
// only for its own block's threads before it reads them back.
template <class C>
__device__ __forceinline__ void make_own_tokens(const gpu::QuantizeOp& op, bool is_producer) {
  if constexpr (C::kFp8Tokens && C::kGroups == 1) {
    if (op.rows == 0) return;
    for (int share = 0; share * (C::Shared::kThreads / gpu::kQuantizeLanes) < op.groups(); ++share)
      gpu::quantize_share(gpu::BlockTeam{}, op, share);
    if (is_producer) {
      ptx::named_barrier_sync<C::Shared::kThreads>(GemmBarrier::tokens_quantized);
    } else {
      ptx::named_barrier_arrive<C::Shared::kThreads>(GemmBarrier::tokens_quantized);
    }
  }
}

// Only the large tiles have variants. Outside FP8, the usual outputs are those that TMA can store.
template <class C, bool kGated = false, bool kUsual = false>
__global__ void __launch_bounds__(C::Shared::kThreads, C::Shared::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ CUtensorMap output) {
  using Shared = typename C::Shared;
  auto& memory = block_memory<GemmMemory<Shared>>();
  if (threadIdx.x == 0) ptx::prefetch_tensor_map(params.map);
  if (threadIdx.x == 0 && params.maps_tokens) ptx::prefetch_tensor_map(params.token_map);
  memory.init();
  __syncthreads();
  // Dependents launch only once the routing is complete, which lets the second GEMM read it without waiting.
  if (params.schedule.routed.given() && !params.gemm.routed_earlier) gpu::grid_dependency_wait();
  gpu::launch_dependents();

  const auto produce = [&](Producer<Shared>& producer) {
    bool ready = false;
    const auto await_tokens = [&] {
      gpu::grid_dependency_wait();
      make_own_tokens<C>(params.gemm.quantize, true);
    };
    for_own_tiles<C>(params.schedule, memory, [&](const gpu::Tile& tile, const auto& near_end) {
      producer.template load<C>(
          params, tile, ready, [&](int stage) { memory.tiles[stage] = tile; }, await_tokens, near_end);
      ready = true;
    });
    if (!ready) await_tokens();  // else this grid could finish before those ahead of it
    producer.finish([&](int stage) { memory.tiles[stage].tokens = 0; });
  };
  const auto consume = [&](ThreadCoords coords) {
    make_own_tokens<C>(params.gemm.quantize, false);
    const auto next_tile = [&](Cursor<C::kStages> cursor) {
      memory.full[cursor.stage].wait(cursor.parity);
      gpu::Tile tile = memory.tiles[cursor.stage];
      tile.tokens = uniform(tile.tokens);
      return tile;
    };
    if constexpr (C::kWide) {
      using Memory = GemmMemory<Shared>;
      using Epilogue =
          std::conditional_t<kGated, GatedEpilogue<Memory, kUsual>, PlainEpilogue<Memory, kUsual>>;
      WideConsumer<C, Memory, Epilogue>(params, output, memory, coords).run(next_tile);
    } else if constexpr (kUsual) {
      LargeConsumer<C, GemmMemory<Shared>, kGated>(params, output, memory, coords).run(next_tile);
    } else {
      for (Cursor<C::kStages> cursor;;) {
        const gpu::Tile tile = next_tile(cursor);
        if (tile.tokens == 0) break;
        run_tile<C>(params, memory, cursor, coords, tile);
      }
    }
  };
  take_roles<Shared>(memory, produce, consume);
}

template <class C>
auto* kernel_for(const gpu::Gemm& gemm) {
  if constexpr (C::kWide) {
    if (gemm.weights.parts > 1) return is_usual(gemm) ? gemm_kernel<C, true, true> : gemm_kernel<C, true>;
    if (is_usual(gemm)) return gemm_kernel<C, false, true>;
  } else if constexpr (C::Shared::kLarge) {
    if (can_map_outputs(gemm))
      return gemm.weights.parts > 1 ? gemm_kernel<C, true, true> : gemm_kernel<C, false, true>;
  }
  return gemm_kernel<C>;
}

// A tile with this many K tiles counts as long: a judgement, which bench/tile_forms.cpp can time.
constexpr int kLongKTiles = 20;

template <class C>
void launch_as(const gpu::Gemm& gemm, int tile_tokens, Stream stream) {
  using Shared = typename C::Shared;
  GemmParams params = describe_gemm<C>(gemm, tile_tokens);
  const int64_t token_tiles = params.schedule.max_token_tiles();
  // TMA fetches whole boxes of adjacent tokens, so it is used where they would be at least half full.
  params.maps_tokens = C::kGroups > 1 && gemm.tokens >= kBoxTokens * token_tiles / 2 &&
                       tile_tokens >= kBoxTokens && !gemm.x.rows && !gemm.x.repeated &&
                       gemm.x.expert_stride == 0 && gemm.x.stride > 0;
  if (params.maps_tokens) {
    constexpr int kSize = C::kFp8Tokens ? 1 : 2;
    params.token_map = map_tokens(gemm.x.data, gemm.tokens, gemm.weights.cols * kSize, gemm.x.stride * kSize);
  }
  const CUtensorMap output =
      Shared::kLarge && can_map_outputs(gemm)
          ? map_outputs(gemm, C::kWide ? kWarpTokens : large_box_tokens(gemm.weights.parts > 1))
          : CUtensorMap{};
  const int64_t max_tiles = token_tiles * params.schedule.row_tiles;
  const dim3 blocks(min<int64_t>(max_tiles, multiprocessor_count() * Shared::kBlocksPerSm));
  // An SM reads only about twice its share of HBM. A few long tiles claim over half its shared memory, so
  // that each gets an SM to itself.
  const bool spread = max_tiles <= multiprocessor_count() && params.k_tiles >= kLongKTiles;
  const size_t shared_bytes = max<size_t>(sizeof(GemmMemory<Shared>), spread ? 115 << 10 : 0);
  gpu::launch(kernel_for<C>(gemm), {blocks, Shared::kThreads, shared_bytes, 1, spread}, stream, params,
              output);
}

// The wide tile writes FP8 if it has a gate, and else pairs of float32, or BF16 by TMA.
bool suits_wide_tiles(const gpu::Gemm& gemm) {
  const gpu::Gemm::Output& y = gemm.y;
  if (gemm.weights.parts > 1) return y.dtype == DType::e4m3;
  if (y.expert_stride != 0 || !fills_wide_tiles(gemm.weights)) return false;
  if (y.dtype == DType::f32)
    return (reinterpret_cast<uintptr_t>(y.data) / sizeof(float) | gemm.weights.rows | y.stride) % 2 == 0;
  return can_map_outputs(gemm);
}

}  // namespace

template <Format kFormat>
void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) {
  constexpr Form kLargest = kFormat == Format::mxfp4_fp8 ? Form::medium : Form::large;  // its two are alike
  const Form largest = is_fp8(kFormat) && !suits_wide_tiles(gemm) ? Form::medium : Form::large;
  with_form(min(static_cast<Form>(tiling.id), largest), [&]<Form kForm> {
    launch_as<Config<kFormat, min(kForm, kLargest)>>(gemm, tiling.tile_tokens, stream);
  });
}

template void launch_gemm<Format::EX_KERNEL_FORMAT>(const gpu::Gemm&, const gpu::Tiling&, Stream);

}  // namespace expertly::hopper
