// Sparse attention over latents, on wgmma. A thread block has 64 heads of one token, whose 512 sums each take
// the registers of two warpgroups. The scorer multiplies queries by keys, takes the softmax, and mixes the
// first half of the values. It hands its weights to the mixer, which has the second half. The producer
// gathers keys.
#include "backends/hopper/sparse_attention.h"

#include <cuda/ptx>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/sparse_attention.cuh"
#include "backends/hopper/sparse_merge.cuh"
#include "backends/ptx/evict.cuh"
#include "backends/ptx/mma.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {
namespace {

using gpu::SoftmaxState;
using gpu::SparseParams;
using gpu::SparseTile;

using namespace sparse;

constexpr int kTileKeys = 64;
constexpr int kPanelColumns = 64, kPanelBytes = kRows * kPanelColumns * sizeof(bf16);
constexpr int kWeights = kTileKeys / 4;  // words in each thread

enum class SparseBarrier : uint8_t {
  full = 1,   // and the next, by stage: from the producer to the scorer
  empty = 3,  // and the next: from both consumers to the producer
  handed = 5,
  taken,
  queries,
  staged,  // and the next: one for each consumer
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
  Swizzled<kPanels> stages[2];
  union {
    Swizzled<kPanels> queries;
    Results results;  // after the last scores
  };

  // A thread of the mixer needs just what the same thread of the scorer has.
  uint4 weights[kWeights / 4][kGroupThreads];
  float4 states[kGroupThreads];

  Barrier landed;  // counts the bytes from the cluster's other splits
};

// The splits of a tile may form a cluster, and then merge their own results.
__device__ __forceinline__ bool merges_in_cluster() { return gpu::Cluster::size() > 1; }

// Lets wgmma read what this thread has copied.
__device__ __forceinline__ void publish_copies() {
  ptx::cp_async_wait_all();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// Takes tiles in pairs, one for each stage. A warp's lanes look up its 16 keys in both.
template <int kPanels, bool kFp8>
__device__ __forceinline__ void produce(const SparseParams& params, Shared<kPanels>& shared,
                                        const KeyList& keys, gpu::KeyRange range) {
  const auto places_from = [&](int first) {
    const int index = first + static_cast<int>(threadIdx.x % 32 / 16 * kTileKeys +
                                               threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 16);
    return index < range.end ? keys.place(index) : SparseTile::kNowhere;
  };
  if (range.first < keys.selected()) gpu::grid_dependency_wait();
  int places = places_from(range.first);
#pragma unroll 1
  for (int first = range.first, stage = 0; first < range.end; first += kTileKeys, stage ^= 1) {
    if (first >= range.first + 2 * kTileKeys)
      ptx::named_barrier_sync<3 * kGroupThreads>(SparseBarrier::empty, stage);
#pragma unroll(kFp8 ? 2 : 4)
    for (int pass = 0; pass < 4; ++pass) {
      const int lane = 16 * stage + Swizzled<kPanels>::own_row(pass) % 16;
      gpu::gather_entry<kFp8, kPanels>(
          params.op, __shfl_sync(gpu::kAllLanes, places, lane), 0,
          [&](int panel) { return shared.stages[stage].own_run(pass, panel); },
          [](int panel) { return Swizzled<kPanels>::own_column(panel); });
    }
    if (stage == 1) places = places_from(first + kTileKeys);
    publish_copies();
    ptx::named_barrier_arrive<2 * kGroupThreads>(SparseBarrier::full, stage);
  }
}

// Brings to L2 the queries and the choice of a thread block that starts as this one ends.
__device__ __forceinline__ void prefetch_later_block(const SparseParams& params, int multiprocessors) {
  const AttentionOp& op = params.op.attention;
  const Selection& selection = params.op.selection;
  const int thread = static_cast<int>(threadIdx.x % kGroupThreads);
  const int first_row = (static_cast<int>(blockIdx.x) + multiprocessors) * kRows;
  const int64_t row = first_row + thread / 32 * 16;
  if (row + 16 > int64_t{params.op.token_count()} * op.heads) return;
  if (thread % 32 == 0)
    ptx::bulk_prefetch_l2(op.queries + row * op.key_width, 16 * op.key_width * sizeof(bf16));
  const int64_t token = params.op.first_token + first_row / op.heads;
  if (selection.chosen && 32 * thread < selection.budget)
    ptx::prefetch_l2(selection.chosen + token * selection.budget + 32 * thread);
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
    if (merges_in_cluster() && thread() == 0)
      ClusterMerge(params_, tile_, range_.filled).expect(shared_.landed);
    if (!range_.empty()) fetch_queries();
#pragma unroll 1
    for (int first = range_.first, stage = 0; first < range_.end; first += kTileKeys, stage ^= 1) {
      begin_tile(first);
      float scores[kTileKeys / 2] = {}, decays[2];
      const ptx::SharedTile queries(&shared_.queries), keys(&shared_.stages[stage]);
      ptx::named_barrier_sync<2 * kGroupThreads>(SparseBarrier::full, stage);
      ptx::wgmma_batch<kTileKeys>(scores, [&] {
#pragma unroll
        for (int k = 0; k < 4 * kPanels; ++k) {
          const int offset = k / 4 * kPanelBytes + k % 4 * 32;
          ptx::Wgmma<kTileKeys>::bf16(scores, queries.at(offset), keys.at(offset));
        }
      });
      gpu::weigh_scores(scores, params_.op.attention.scale, range_.end - first, states_, weights_, decays);

      // Either barrier also keeps a warp's results off queries that another still reads.
      if (first > range_.first) {
        ptx::named_barrier_sync<2 * kGroupThreads>(SparseBarrier::taken);
      } else {
        ptx::named_barrier_sync<kGroupThreads>(SparseBarrier::queries);
      }
#pragma unroll
      for (int i = 0; i < kWeights; i += 4)
        shared_.weights[i / 4][thread()] = {weights_[i], weights_[i + 1], weights_[i + 2], weights_[i + 3]};
      shared_.states[thread()] = {states_[0].top, states_[0].sum, states_[1].top, states_[1].sum};
      ptx::named_barrier_arrive<2 * kGroupThreads>(SparseBarrier::handed);
      mix(first, stage, 0, decays);
    }
    store(0);
  }

  __device__ void run_mixer() {
#pragma unroll 1
    for (int first = range_.first, stage = 0; first < range_.end; first += kTileKeys, stage ^= 1) {
      begin_tile(first);
      ptx::named_barrier_sync<2 * kGroupThreads>(SparseBarrier::handed);
#pragma unroll
      for (int i = 0; i < kWeights; i += 4)
        *reinterpret_cast<uint4*>(weights_ + i) = shared_.weights[i / 4][thread()];
      const float4 states = shared_.states[thread()];
      if (first + kTileKeys < range_.end) ptx::named_barrier_arrive<2 * kGroupThreads>(SparseBarrier::taken);
      const float decays[2] = {states_[0].raise(states.x), states_[1].raise(states.z)};
      states_[0].sum = states.y;
      states_[1].sum = states.w;
      mix(first, stage, kValueWidth / 2, decays);
    }
    store(1);
  }

 private:
  static constexpr int kSums = kValueWidth / 4;

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }
  __device__ static int row() { return thread() / 32 * 16 + thread() % 32 / 4; }

  // A prompt's queries and results are touched once, and would push the entries out of L2.
  __device__ bool streams() const { return params_.splits == 1; }

  __device__ void fetch_queries() const {
    const AttentionOp& op = params_.op.attention;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int own = Swizzled<kPanels>::own_row(pass);
      const bf16* query = op.queries + tile_.index_of(op, ::min(own, tile_.rows - 1)) * op.key_width;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint32_t to = ptx::shared_address(shared_.queries.own_run(pass, panel));
        const bf16* from = query + Swizzled<kPanels>::own_column(panel);
        streams() ? ptx::cp_async16_streaming(to, from, own < tile_.rows)
                  : ptx::cp_async16(to, from, own < tile_.rows);
      }
    }
    publish_copies();
    ptx::named_barrier_sync<kGroupThreads>(SparseBarrier::queries);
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
      ptx::named_barrier_arrive<3 * kGroupThreads>(SparseBarrier::empty, stage);
  }

  __device__ void stage_results(int half, const float (&factors)[2]) const {
    const int lane = thread() % 32;
#pragma unroll
    for (int first = 0; first < kSums; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* sums = sums_ + first + 2 * i;
        pairs[i] = gpu::pack_bf16(sums[0] * factors[i % 2], sums[1] * factors[i % 2]);
      }
      ptx::stmatrix<false>(
          &shared_.results[half][thread() / 32 * 16 + lane % 16].values[2 * first + lane / 16 * 8], pairs);
    }
  }

  // The results pass through shared memory, so that a warp can store whole lines.
  __device__ void store(int half) {
    gpu::grid_dependency_wait();
    gpu::launch_dependents();  // any sooner, the next kernels' loads would slow the choice and the gather
    if (merges_in_cluster()) return merge_splits(half);
    const int lane = thread() % 32, first_row = thread() / 32 * 16;
    const SoftmaxState states[2] = {gpu::finished(states_[0]), gpu::finished(states_[1])};
    stage_results(half, {states[0].normalized(1), states[1].normalized(1)});
    if (half == 0 && lane % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) tile_.store_state(params_, row() + 8 * i, states[i]);
    }
    __syncwarp();
    auto* y = reinterpret_cast<uint4*>(tile_.y_of(params_, first_row) + half * HalfRow::kColumns) + lane;
#pragma unroll
    for (int i = 0; i < 16; ++i, y += params_.splits * kValueWidth / 8) {
      const uint4 run = reinterpret_cast<const uint4*>(shared_.results[half][first_row + i].values)[lane];
      if (first_row + i >= tile_.rows) break;
      if (streams()) {
        ptx::store_streaming(y, run);
      } else {
        *y = run;
      }
    }
  }

  // Tells the cluster, as the last tile begins, that the other stage is free.
  __device__ void begin_tile(int first) const {
    if (merges_in_cluster() && first + kTileKeys >= range_.end) ptx::cluster_arrive_relaxed();
  }

  // The stage that a split's last tile leaves free.
  __device__ const HalfRow* inbox_of(int split) const {
    return reinterpret_cast<const HalfRow*>(&shared_.stages[ceil_div(range_.keys_of(split), kTileKeys) % 2]);
  }

  // The producers have exited, which counts as arriving at the cluster's barriers.
  __device__ void merge_splits(int half) {
    if (range_.empty()) ptx::cluster_arrive_relaxed();
    SoftmaxState states[2] = {gpu::finished(states_[0]), gpu::finished(states_[1])};
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors[i] = states[i].raise(ceilf(states[i].top));
      states[i].sum *= factors[i];
      shared_.results[half][row() + 8 * i].state = states[i];
    }
    stage_results(half, factors);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
    const ClusterMerge merge(params_, tile_, range_.filled);
    ptx::cluster_wait();
    merge.send(shared_.results, inbox_of(thread() % 32), shared_.landed);
    ptx::named_barrier_sync<kGroupThreads>(SparseBarrier::staged, half);
    merge.finish(shared_.results, inbox_of(tile_.split), shared_.landed);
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
    sparse_kernel(const __grid_constant__ SparseParams params, int multiprocessors, bool follows_choice) {
  static_assert(sizeof(Shared<kPanels>) <= gpu::kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t sparse_memory[];
  auto& shared = *reinterpret_cast<Shared<kPanels>*>(sparse_memory);
  const SparseTile tile(params, kRows);
  const KeyList keys(params.op, params.op.first_token + tile.token);
  gpu::KeyRange range(keys, params, tile.split);
  range.first = uniform(range.first);
  range.end = uniform(range.end);
  const int group = uniform(static_cast<int>(threadIdx.x / kGroupThreads));
  if (!follows_choice) gpu::grid_dependency_wait();
  if (range.empty() && !merges_in_cluster()) return gpu::grid_dependency_wait();
  if (group == 0) {
    ptx::grow_registers_to<216>();
    Consumer<kPanels>(params, shared, tile, range).run_scorer();
  } else if (group == 1) {
    ptx::grow_registers_to<184>();
    Consumer<kPanels>(params, shared, tile, range).run_mixer();
  } else {
    ptx::shrink_registers_to<104>();
    produce<kPanels, kFp8>(params, shared, keys, range);
    if (params.splits == 1) prefetch_later_block(params, multiprocessors);
  }
}

template <int kPanels>
void launch_as(const SparseParams& params, unsigned cluster, bool follows_choice, Stream stream) {
  gpu::launch(
      params.op.attention.cache.is_fp8() ? sparse_kernel<kPanels, true> : sparse_kernel<kPanels, false>,
      {dim3(params.tiles * params.splits), 3 * kGroupThreads, sizeof(Shared<kPanels>), cluster}, stream,
      params, multiprocessor_count(), follows_choice);
}

// Clusters save the merge's kernel, but a second wave of them would cost more. One lies within a GPC, and a
// card can be counted on for seven of those with 16 SMs in 132.
bool fits_in_clusters(const SparseParams& params) {
  const int groups = multiprocessor_count() * 7 / 132;
  return params.splits <= kMaxClusterSplits && params.tiles <= groups * (16 / params.splits);
}

}  // namespace

// With 16 heads or fewer, gathering takes longer than mma.sync does.
bool has_sparse_kernel(const SparseAttentionOp& sparse) {
  const AttentionOp& op = sparse.attention;
  return op.value_column == 0 && op.value_width == kValueWidth && op.cache.heads == 1 && op.heads > 16 &&
         (op.key_width == kValueWidth || op.key_width == kValueWidth + kPanelColumns);
}

void attend_sparsely(const SparseAttentionOp& op, bool follows_choice, std::byte* scratch, Stream stream) {
  const SparseParams params = SparseParams::plan(op, scratch, kRows, kTileKeys, 1);
  const int cluster = fits_in_clusters(params) ? params.splits : 1;
  (op.attention.key_width == kValueWidth ? launch_as<8> : launch_as<9>)(params, cluster, follows_choice,
                                                                        stream);
  if (cluster == 1) params.merge(stream);
}

}  // namespace expertly::hopper
