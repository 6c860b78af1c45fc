// Both GEMMs of a layer's experts in one launch, so that the weights never stop streaming. They start before
// the routing is known, with a guess at each block's first task. tasks.cuh has the order of the work, and
// queue.cuh hands it out. A task passes through a block's warps in four steps:
//
//   1. The weight warp claims it, and starts to fetch its weights.
//   2. One token warp finds its rows, while the other waits for the tasks that make them. Both fetch them.
//   3. The consumers multiply and store.
//   4. The signal warp tells other blocks, which spares the consumers a fence. It first rounds FP8 outputs.
#include <algorithm>
#include <utility>

#include "backends/cuda/dispatch.cuh"
#include "backends/hopper/narrow/consumer.cuh"
#include "backends/hopper/narrow/producers.cuh"
#include "backends/hopper/narrow/queue.cuh"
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

template <class C>
__device__ __forceinline__ Tile first_tile_of(const LayerParams& params, const Task& task) {
  return {params.problems[uniform(task.phase)],
          uniform(task.expert),
          uniform(task.tokens),
          uniform(task.first_unit),
          ::min(uniform(task.units), C::kGroups),
          uniform<int>(task.rereads) != 0};
}

template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const LayerParams& params, const Task& task, const Body& body) {
  Tile tile = first_tile_of<C>(params, task);
  const int end = tile.first_unit + uniform(task.units);
#pragma unroll 1
  do {
    tile.units = ::min(end - tile.first_unit, C::kGroups);
    body(tile, tile.first_unit + tile.units == end);
    tile.first_unit += C::kGroups;
  } while (C::kGroups < 4 && tile.first_unit < end);
}

// Fetches the start of the block's guess while the routing runs, and returns how many stages.
template <class C>
__device__ __forceinline__ int fetch_guess(const LayerParams& params, const TaskList<C>& list,
                                           TaskRing& tasks, WeightProducer<C>& weights) {
  if (blockIdx.x >= params.guessed_tasks) return 0;
  list.describe(static_cast<int>(blockIdx.x), tasks.tasks[0]);
  const Tile tile = first_tile_of<C>(params, tasks.tasks[0]);
  const int most = ::min(params.ring.stages, tile.problem.k_tiles - 1);
  return weights.fetch(tile, 0,
                       [&](int k_tile) { return k_tile < most && (k_tile == 0 || weights.pause()); });
}

// The first task is the block's guess, with `fetched` stages in the ring, unless that has no tokens.
template <class C>
__device__ __forceinline__ void claim_tasks(const LayerParams& params, TaskList<C>& list, TaskCursor cursor,
                                            WeightProducer<C>& weights, Queue& queue, int fetched) {
  int guessing = queue.has_guess() && list.count_tokens(cursor.task());
  if (!guessing) queue.draw();
  int listed = false;  // a bool could not be in a uniform register
#pragma unroll 1
  for (;; cursor.advance()) {
    Task& task = cursor.task();
    if (!std::exchange(guessing, false)) {
      if (!std::exchange(listed, true)) list.await_token_tiles();
      cursor.await_slot();
#pragma unroll 1
      while (list.describe(queue.take(list.first_gemm_tasks()), task) && !list.count_tokens(task))
        queue.draw();
      if (fetched > 0) weights.take_back(std::exchange(fetched, 0));
    }
    cursor.finish(kClaimed);
    if (uniform(task.tokens) == 0) break;
    for_each_tile<C>(params, task, [&](const Tile& tile, bool is_last) {
      // The next number is drawn one stage ahead: late, so that tasks go to the blocks that are free first.
      weights.fetch(tile, std::exchange(fetched, 0), [&](int k_tile) {
        if (is_last && k_tile == tile.problem.k_tiles - 1) queue.draw();
        return true;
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
                                             const TaskList<C>& list, TaskCursor cursor, bool finds_rows) {
  TokenProducer<C> tokens(ring);
  cursor.for_each(kClaimed, [&](Task& task) {
    finds_rows ? list.find_rows(task) : await_inputs(params, task);
    cursor.finish(kReady);
    cursor.await(kReady);
    for_each_tile<C>(params, task, [&](const Tile& tile, bool /*is_last*/) {
      with_layout<C>(tile, [&]<class L> {
        tokens.template fetch<L>(tile, [&](int token) { return task.x_rows[token]; }, [] {});
      });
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
  TaskRing& tasks = *ring.template at<TaskRing>(kTasksAt);
  TaskList<C> list(params, ring);
  WeightProducer<C> weights(ring);
  if (warp < kPhases && params.row_tiles[warp] > 0 && ptx::elect_one())
    ptx::prefetch_tensor_map(params.problems[warp].map);
  TaskCursor::set_up(tasks, warp - 8, 4 * C::kGroups);
  ring.set_up(warp);
  weights.set_up(params.problems[kUp].gemm.weights.format);
  list.clear();
  __syncthreads();

  const int fetched = warp == kWeightWarp ? fetch_guess(params, list, tasks, weights) : 0;

  // The next launch reads the routing without waiting.
  gpu::grid_dependency_wait();
  gpu::launch_dependents();
  ring.woken() = true;
  Queue queue(params);
  if (warp == kWeightWarp) queue.begin();
  list.count_pairs();
  __syncthreads();

  if (warp >= 4) list.list_token_tiles(warp);

  // ptxas lays the branches out from the last to the first. The consumers' code is long, and only a kernel's
  // first 64 KiB are fetched ahead.
  TaskCursor cursor(tasks);
  if (warp >= 4) {
    Consumer<C> consumer(ring, warp);
    cursor.for_each(kReady, [&](const Task& task) {
      for_each_tile<C>(params, task, [&](const Tile& tile, bool /*is_last*/) {
        consumer.run(tile, [&](int token) { return task.y_rows[token]; });
      });
      cursor.finish(kStored);
    });
  } else if (warp == kWeightWarp) {
    claim_tasks<C>(params, list, cursor, weights, queue, fetched);
  } else if (warp <= kTokenWarps) {
    fetch_tokens<C>(params, ring, list, cursor, warp == 1);
  } else {
    cursor.for_each(kReady, [&](const Task& task) {
      cursor.await(kStored);
      signal<C>(params, task);
      cursor.finish(kSignalled);
    });
  }
}

template <Format kFormat, bool kDeep>
auto* kernel_for(const LayerParams& params) {
  const bool usual = std::ranges::all_of(params.problems, [](const Problem& problem) {
    return problem.outputs == Outputs::plain || problem.outputs == Outputs::swiglu;
  });
  if constexpr (kDeep) {
    if (params.shared_token_tiles > 0 && !params.problems[kSharedUp].deep)
      return usual ? experts_kernel<MixedConfig<kFormat, Outputs::swiglu>>
                   : experts_kernel<MixedConfig<kFormat, Outputs::any>>;
  }
  return usual ? experts_kernel<Config<kFormat, kDeep, Outputs::swiglu>>
               : experts_kernel<Config<kFormat, kDeep, Outputs::any>>;
}

}  // namespace

template <Format kFormat>
void launch_layer(const LayerParams& params, int blocks, Stream stream) {
  gpu::launch(
      params.ring.deep ? kernel_for<kFormat, expands(kFormat)>(params) : kernel_for<kFormat, false>(params),
      {dim3(blocks), (1 + max_groups(kFormat)) * kGroupThreads, static_cast<size_t>(params.end), 1, true},
      stream, params);
}

template void launch_layer<Format::EX_KERNEL_FORMAT>(const LayerParams&, int, Stream);

}  // namespace expertly::hopper::narrow
