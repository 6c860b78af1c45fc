// Sparse attention over latents, on wgmma. A thread block has 64 heads of one token, whose 512 sums each take
// the registers of two warpgroups. The scorer multiplies queries by keys, takes the softmax, and mixes the
// first half of the values. It hands its weights to the mixer, which has the second half. The producer
// gathers keys.
#include "backends/hopper/sparse_attention.h"

#include <cuda/ptx>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/sparse_attention.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {
namespace {

using gpu::SoftmaxState;
using gpu::SparseParams;
using gpu::SparseTile;

constexpr int kGroupThreads = 128;
constexpr int kRows = 64, kTileKeys = 64;
constexpr int kValueWidth = 512;
constexpr int kPanelColumns = 64, kPanelBytes = kRows * kPanelColumns * sizeof(bf16);
constexpr int kWeights = kTileKeys / 4;  // words in each thread

enum class Barrier : uint8_t {
  full = 1,   // and the next, by stage: from the producer to the scorer
  empty = 3,  // and the next: from both consumers to the producer
  handed = 5,
  taken,
  queries,
};

// 64 rows, in panels of 128-byte rows under the 128-byte swizzle.
template <int kPanels>
struct Swizzled {
  bf16 panels[kPanels][kRows][kPanelColumns];

  // A warp has 16 rows, and fills them four at a time: eight lanes take a row's run in each panel.
  __device__ static int own_row(int pass) {
    return static_cast<int>(threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 8) + 4 * pass;
  }
  __device__ static int own_column(int panel) {
    return panel * kPanelColumns + static_cast<int>(threadIdx.x % 8 * 8);
  }
  __device__ bf16* own_run(int pass, int panel) {
    return &panels[panel][own_row(pass)][(threadIdx.x ^ own_row(pass)) % 8 * 8];
  }
};

template <int kPanels>
struct Shared {
  Swizzled<kPanels> queries, stages[2];

  // A thread of the mixer needs just what the same thread of the scorer has.
  uint4 weights[kWeights / 4][kGroupThreads];
  float4 states[kGroupThreads];
};

__device__ __forceinline__ void publish_copies() {
  ptx::cp_async_wait_all();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

template <int kPanels, bool kFp8>
__device__ __forceinline__ void produce(const SparseParams& params, Shared<kPanels>& shared,
                                        const KeyList& keys, gpu::KeyRange range) {
  const auto place_in = [&](int first) {
    const int index = first + static_cast<int>(threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 16);
    return index < range.end ? keys.place(index) : SparseTile::kNowhere;
  };
  int place = place_in(range.first);
#pragma unroll 1
  for (int first = range.first, stage = 0; first < range.end; first += kTileKeys, stage ^= 1) {
    if (first >= range.first + 2 * kTileKeys)
      ptx::named_barrier_sync<3 * kGroupThreads>(Barrier::empty, stage);
#pragma unroll(kFp8 ? 2 : 4)
    for (int pass = 0; pass < 4; ++pass) {
      gpu::gather_entry<kFp8, kPanels>(
          params.op, __shfl_sync(gpu::kAllLanes, place, Swizzled<kPanels>::own_row(pass) % 16), 0,
          [&](int panel) { return shared.stages[stage].own_run(pass, panel); },
          [](int panel) { return Swizzled<kPanels>::own_column(panel); });
    }
    place = place_in(first + kTileKeys);
    publish_copies();
    ptx::named_barrier_arrive<2 * kGroupThreads>(Barrier::full, stage);
  }
}

// A consumer's half of the values. A thread has two rows, 8 apart.
template <int kPanels>
class Consumer {
 public:
  __device__ Consumer(const SparseParams& params, Shared<kPanels>& shared, const SparseTile& tile,
                      gpu::KeyRange range)
      : params_(params), shared_(shared), tile_(tile), range_(range) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      states_[half] = tile.first_state(params.op.attention, row() + 8 * half);
  }

  __device__ void run_scorer() {
    fetch_queries();
#pragma unroll 1
    for (int first = range_.first, stage = 0; first < range_.end; first += kTileKeys, stage ^= 1) {
      float scores[kTileKeys / 2] = {}, decays[2];
      const ptx::SharedTile queries(&shared_.queries), keys(&shared_.stages[stage]);
      ptx::named_barrier_sync<2 * kGroupThreads>(Barrier::full, stage);
      ptx::wgmma_batch<kTileKeys>(scores, [&] {
#pragma unroll
        for (int k = 0; k < 4 * kPanels; ++k) {
          const int offset = k / 4 * kPanelBytes + k % 4 * 32;
          ptx::Wgmma<kTileKeys>::bf16(scores, queries.at(offset), keys.at(offset));
        }
      });
      gpu::weigh_scores(scores, params_.op.attention.scale, range_.end - first, states_, weights_, decays);

      if (first > range_.first) ptx::named_barrier_sync<2 * kGroupThreads>(Barrier::taken);
#pragma unroll
      for (int i = 0; i < kWeights; i += 4)
        shared_.weights[i / 4][thread()] = {weights_[i], weights_[i + 1], weights_[i + 2], weights_[i + 3]};
      shared_.states[thread()] = {states_[0].top, states_[0].sum, states_[1].top, states_[1].sum};
      ptx::named_barrier_arrive<2 * kGroupThreads>(Barrier::handed);
      mix(first, stage, 0, decays);
    }
    tile_.store<kSums>(params_, sums_, states_, row(), 0);
  }

  __device__ void run_mixer() {
#pragma unroll 1
    for (int first = range_.first, stage = 0; first < range_.end; first += kTileKeys, stage ^= 1) {
      ptx::named_barrier_sync<2 * kGroupThreads>(Barrier::handed);
#pragma unroll
      for (int i = 0; i < kWeights; i += 4)
        *reinterpret_cast<uint4*>(weights_ + i) = shared_.weights[i / 4][thread()];
      const float4 states = shared_.states[thread()];
      if (first + kTileKeys < range_.end) ptx::named_barrier_arrive<2 * kGroupThreads>(Barrier::taken);
      const float decays[2] = {states_[0].raise(states.x), states_[1].raise(states.z)};
      states_[0].sum = states.y;
      states_[1].sum = states.w;
      mix(first, stage, kValueWidth / 2, decays);
    }
    tile_.store<kSums>(params_, sums_, states_, row(), kValueWidth / 2);
  }

 private:
  static constexpr int kSums = kValueWidth / 4;

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }
  __device__ static int row() { return thread() / 32 * 16 + thread() % 32 / 4; }

  __device__ void fetch_queries() const {
    const AttentionOp& op = params_.op.attention;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int own = Swizzled<kPanels>::own_row(pass);
      const bf16* query = op.queries + tile_.index_of(op, ::min(own, tile_.rows - 1)) * op.key_width;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        ptx::cp_async16(ptx::shared_address(shared_.queries.own_run(pass, panel)),
                        query + Swizzled<kPanels>::own_column(panel), own < tile_.rows);
    }
    publish_copies();
    ptx::named_barrier_sync<kGroupThreads>(Barrier::queries);
  }

  // Adds a tile's weighted values, and gives its stage back if the producer will want it.
  __device__ void mix(int first, int stage, int first_column, const float (&decays)[2]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] *= decays[i / 2 % 2];
    const ptx::SharedTile values(shared_.stages[stage].panels[first_column / kPanelColumns]);
    ptx::pin<kWeights>(weights_);
    ptx::wgmma_batch<2 * kSums>(sums_, [&] {
#pragma unroll
      for (int i = 0; i < 2 * kTileKeys / 16; ++i) {
        const int k = i / 2, part = i % 2;
        ptx::wgmma_transposed_b<128, kPanelBytes>(sums_ + 64 * part, weights_ + 4 * k,
                                                  values.at(2 * part * kPanelBytes + k * kPanelBytes / 4));
      }
    });
    ptx::pin<kWeights>(weights_);
    if (first + 2 * kTileKeys < range_.end)
      ptx::named_barrier_arrive<3 * kGroupThreads>(Barrier::empty, stage);
  }

  const SparseParams& params_;
  Shared<kPanels>& shared_;
  SparseTile tile_;
  gpu::KeyRange range_;
  SoftmaxState states_[2];
  alignas(16) uint32_t weights_[kWeights];
  float sums_[kSums] = {};
};

template <int kPanels, bool kFp8>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    sparse_kernel(const __grid_constant__ SparseParams params) {
  static_assert(sizeof(Shared<kPanels>) <= gpu::kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t sparse_memory[];
  auto& shared = *reinterpret_cast<Shared<kPanels>*>(sparse_memory);
  gpu::launch_dependents_and_wait();
  const SparseTile tile(params.op, kRows);
  const KeyList keys(params.op, params.op.first_token + tile.token);
  gpu::KeyRange range(keys, params.splits, kTileKeys);
  // The shuffles tell the compiler that whole warps take the same branches.
  range.first = __shfl_sync(gpu::kAllLanes, range.first, 0);
  range.end = __shfl_sync(gpu::kAllLanes, range.end, 0);
  const int group = __shfl_sync(gpu::kAllLanes, static_cast<int>(threadIdx.x / kGroupThreads), 0);
  if (group == 0) {
    ptx::grow_registers_to<216>();
    Consumer<kPanels>(params, shared, tile, range).run_scorer();
  } else if (group == 1) {
    ptx::grow_registers_to<184>();
    Consumer<kPanels>(params, shared, tile, range).run_mixer();
  } else {
    ptx::shrink_registers_to<104>();
    produce<kPanels, kFp8>(params, shared, keys, range);
  }
}

template <int kPanels>
void launch_as(const SparseParams& params, Stream stream) {
  gpu::launch(
      params.op.attention.cache.is_fp8() ? sparse_kernel<kPanels, true> : sparse_kernel<kPanels, false>,
      {dim3(params.tiles, params.splits), 3 * kGroupThreads, sizeof(Shared<kPanels>)}, stream, params);
}

}  // namespace

// With 16 heads or fewer, gathering takes longer than mma.sync does.
bool has_sparse_kernel(const SparseAttentionOp& sparse) {
  const AttentionOp& op = sparse.attention;
  return op.value_column == 0 && op.value_width == kValueWidth && op.cache.heads == 1 && op.heads > 16 &&
         (op.key_width == kValueWidth || op.key_width == kValueWidth + kPanelColumns);
}

void attend_sparsely(const SparseAttentionOp& op, std::byte* scratch, Stream stream) {
  const SparseParams params = SparseParams::plan(op, scratch, kRows, 1);
  op.attention.key_width == kValueWidth ? launch_as<8>(params, stream) : launch_as<9>(params, stream);
  params.merge(stream);
}

}  // namespace expertly::hopper
