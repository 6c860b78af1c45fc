// Both GEMMs of a layer's experts in one launch, so that the weights never stop streaming. tasks.cuh has the
// order of the work. A task passes through a block's warps in four steps:
//
//   1. The weight warp claims it, and starts to fetch its weights.
//   2. One token warp finds its rows, while the other waits for the tasks that make them. Both fetch them.
//   3. The consumers multiply and store.
//   4. The signal warp tells other blocks, which spares the consumers a fence. It first rounds FP8 outputs.
#include "backends/cuda/dispatch.cuh"
#include "backends/hopper/narrow/consumer.cuh"
#include "backends/hopper/narrow/producers.cuh"
#include "backends/hopper/narrow/tasks.cuh"

namespace expertly::hopper::narrow {
namespace {

enum Step : uint8_t { kClaimed, kReady, kStored, kSignalled };

// A warp's place in the ring of tasks.
class TaskCursor {
 public:
  __device__ explicit TaskCursor(TaskRing& ring) : ring_(ring) {}

  // One warp calls it for each step.
  __device__ static void set_up(TaskRing& ring, int step, int consumer_warps) {
    if (step < kClaimed || step > kSignalled || lane() >= TaskRing::kSlots) return;
    const int warps = step == kReady ? kTokenWarps : step == kStored ? consumer_warps : 1;
    reinterpret_cast<Barrier&>(ring.barriers[lane()][step]).init(warps);
  }

  __device__ Task& task() const { return ring_.tasks[cursor_.stage]; }
  __device__ void await(Step step) const { barrier(step).wait(cursor_.parity); }
  __device__ void await_slot() const { barrier(kSignalled).wait_or_trap(cursor_.parity ^ 1); }
  __device__ void finish(Step step) const { barrier(step).arrive_as_warp(lane()); }
  __device__ void advance() { cursor_.advance(); }

  // Calls body(task) for each task, once it has passed `step`.
  template <class Body>
  __device__ __forceinline__ void for_each(Step step, const Body& body) {
#pragma unroll 1
    for (;; advance()) {
      await(step);
      if (uniform(task().tokens) == 0) return;
      body(task());
    }
  }

 private:
  __device__ Barrier& barrier(Step step) const {
    return reinterpret_cast<Barrier&>(ring_.barriers[cursor_.stage][step]);
  }

  TaskRing& ring_;
  Cursor<TaskRing::kSlots> cursor_;
};

template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const LayerParams& params, const Task& task, const Body& body) {
  const int first = uniform(task.first_unit), end = first + uniform(task.units);
  Tile tile{params.problems[uniform(task.phase)], uniform(task.expert), uniform(task.tokens), first, 0,
            uniform<int>(task.rereads) != 0};
#pragma unroll 1
  do {
    tile.units = ::min(end - tile.first_unit, C::kGroups);
    body(tile, tile.first_unit + tile.units == end);
    tile.first_unit += C::kGroups;
  } while (C::kGroups < 4 && tile.first_unit < end);
}

// Gives the first lane the next task's number. The compiler would wait for an atomicAdd at once.
__device__ __forceinline__ void draw(const LayerParams& params, int& number) {
  if (lane() == 0)
    number = static_cast<int>(atomicInc(reinterpret_cast<uint32_t*>(params.counters), INT32_MAX));
}

template <class C>
__device__ __forceinline__ void claim_tasks(const LayerParams& params, const TaskList<C::kTokens>& list,
                                            TaskCursor cursor, WeightProducer<C>& weights, int number) {
#pragma unroll 1
  for (;; cursor.advance()) {
    cursor.await_slot();
    Task& task = cursor.task();
    list.describe(uniform(number), task);
    cursor.finish(kClaimed);
    if (uniform(task.tokens) == 0) break;
    for_each_tile<C>(params, task, [&](const Tile& tile, bool is_last) {
      // The next number is drawn one stage ahead: late, so that tasks go to the blocks that are free first.
      weights.fetch(tile, [&](int k_tile) {
        if (is_last && k_tile == tile.problem.k_tiles - 1) draw(params, number);
      });
    });
  }
  weights.finish();
}

__device__ __forceinline__ void await_inputs(const LayerParams& params, const Task& task) {
  if (task.phase < kSharedDown) return;
  const int* finished = params.counters + kFirstSignal + task.token_tile;
  const int all = params.row_tiles[task.phase - kSharedDown];
  for (uint32_t tries = 0; ptx::load_acquire(finished) < all;) {
    if (++tries == 1U << 26) __trap();
  }
}

template <class C>
__device__ __forceinline__ void fetch_tokens(const LayerParams& params, const Ring<C>& ring,
                                             const TaskList<C::kTokens>& list, TaskCursor cursor,
                                             bool finds_rows) {
  TokenProducer<C> tokens(ring);
  cursor.for_each(kClaimed, [&](Task& task) {
    finds_rows ? list.find_rows(task) : await_inputs(params, task);
    cursor.finish(kReady);
    cursor.await(kReady);
    for_each_tile<C>(params, task, [&](const Tile& tile, bool /*is_last*/) {
      tokens.fetch(tile, [&](int token) { return task.x_rows[token]; }, [] {});
    });
  });
  cursor.finish(kReady);
  tokens.finish();
}

// A task of the first GEMM has the 128 outputs that share an FP8 scale.
template <class C>
__device__ __forceinline__ void signal(const LayerParams& params, const Task& task) {
  if (task.phase >= kSharedDown) return;
  if constexpr (C::kFp8Tokens) {
    const int group = task.first_unit / params.task_units[task.phase];
#pragma unroll 2
    for (int first = 0; first < task.tokens; first += 32 / gpu::kQuantizeLanes) {
      const int token = first + lane() / gpu::kQuantizeLanes;
      gpu::quantize_at(params.requantize[task.phase], task.y_rows[token], group, token < task.tokens);
    }
    __syncwarp();
  }
  if (lane() == 0) ptx::increment_release(params.counters + kFirstSignal + task.token_tile);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) experts_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const Ring<C> ring{SharedBytes(bytes), params.ring};
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  TaskRing& tasks = *ring.template at<TaskRing>(ring.shape.end());
  TaskList<C::kTokens> list(params, ring);
  WeightProducer<C> weights(ring);
  if (warp < kPhases && params.row_tiles[warp] > 0 && ptx::elect_one())
    ptx::prefetch_tensor_map(params.problems[warp].map);
  TaskCursor::set_up(tasks, warp - 8, 4 * C::kGroups);
  ring.set_up(warp);
  weights.set_up(params.problems[kUp].gemm.weights.format);
  list.clear();
  __syncthreads();

  // The next launch reads the routing without waiting.
  gpu::grid_dependency_wait();
  gpu::launch_dependents();
  int number = 0;
  if (warp == kWeightWarp) draw(params, number);
  list.count_pairs();
  __syncthreads();
  list.list_token_tiles();
  __syncthreads();

  TaskCursor cursor(tasks);
  if (warp == kWeightWarp) {
    claim_tasks<C>(params, list, cursor, weights, number);
  } else if (warp <= kTokenWarps) {
    fetch_tokens<C>(params, ring, list, cursor, warp == 1);
  } else if (warp >= 4) {
    Consumer<C> consumer(ring, warp);
    cursor.for_each(kReady, [&](const Task& task) {
      for_each_tile<C>(params, task, [&](const Tile& tile, bool /*is_last*/) {
        consumer.run(tile, [&](int token) { return task.y_rows[token]; });
      });
      cursor.finish(kStored);
    });
  } else {
    cursor.for_each(kReady, [&](const Task& task) {
      cursor.await(kStored);
      signal<C>(params, task);
      cursor.finish(kSignalled);
    });
  }
}

}  // namespace

template <Format kFormat>
void launch_layer(const LayerParams& params, int blocks, Stream stream) {
  using Deepest = Config<kFormat, expands(kFormat)>;
  gpu::launch(params.ring.deep ? experts_kernel<Deepest> : experts_kernel<Config<kFormat, false>>,
              {dim3(blocks), Deepest::kThreads, static_cast<size_t>(params.end), 1, true}, stream, params);
}

template void launch_layer<Format::EX_KERNEL_FORMAT>(const LayerParams&, int, Stream);

}  // namespace expertly::hopper::narrow
