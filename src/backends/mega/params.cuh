// What the mega kernel's producer and consumers share: its parameters and its shared memory.
#pragma once

#include "backends/hopper/block.cuh"
#include "backends/mega/plan.h"
#include "backends/mega/tasks.h"
#include "backends/ptx/sync.cuh"

namespace expertly::mega {

using hopper::Form;

constexpr int kGemms = 5;

// A phase's index among LayerParams::gemms, or -1 if it is no GEMM.
EX_HD constexpr int gemm_of(Phase phase) {
  if (phase == Phase::router) return 0;
  if (phase == Phase::shared_up) return 1;
  return phase >= Phase::up && phase <= Phase::down
             ? static_cast<int>(phase) - static_cast<int>(Phase::up) + 2
             : -1;
}

// What every task reads lies together, as each line of these costs a miss.
struct LayerParams {
  hopper::GemmParams gemms[kGemms];
  TaskList tasks;
  int* counters;
  CounterLayout layout;
  uint32_t max_polls;  // the kernel traps after polling one signal so often
  int inner_groups;    // arrivals for each token tile
  bool lent;           // the counters are a graph's, and serve its next launch too
  bool shares_gpu;     // a peer runs here too, and an early dependent could take its SMs
  int routing_warps;
  RouteOp route;
  gpu::QuantizeOp quantize;
  gpu::SortOp sort;
  gpu::QuantizeOp requantize[2];  // the shared expert's, and the routed ones'
  gpu::CombineOp combine;
  Exchange exchange;
};

__device__ __forceinline__ void launch_dependents(const LayerParams& params) {
  if (!params.shares_gpu) gpu::launch_dependents();
}

// What the producer tells the consumer warpgroups.
struct alignas(16) Task {
  gpu::Tile tile;  // a task that is no GEMM has its index in row_tile
  int phase;
  int raises;  // the index of its signal among the counters
};

// Tiles in the routed experts' format, and BF16 tiles in the same ring.
template <Format kFormat, Form kForm>
struct Layer {
  using Shared = hopper::Ring<kFormat, kForm>;
  using Own = hopper::Config<kFormat, kForm>;
  using Guest = hopper::Config<Format::bf16, kForm, Shared>;
  static constexpr int kConsumerThreads = Shared::kGroups * hopper::kGroupThreads;

  struct Memory : Shared {
    Task tasks[Shared::kStages];  // sent with each task's first stage
    struct Claim {
      Task task;
      Need need;  // its signal is an index among the counters
      bool ready;
    } claims[2];
    bool arrived_last;
  };

  // Calls body<C>() with the GEMM's configuration.
  template <class Body>
  EX_HD static void with_config(const gpu::Gemm& gemm, const Body& body) {
    if constexpr (kFormat != Format::bf16) {
      if (gemm.weights.format == Format::bf16) return body.template operator()<Guest>();
    }
    body.template operator()<Own>();
  }
};

// The consumer warpgroups as one team.
template <int kThreads>
struct ConsumerTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static constexpr int size() { return kThreads; }
  __device__ static void sync() { ptx::named_barrier_sync<kThreads>(hopper::GemmBarrier::consumers); }
};

}  // namespace expertly::mega
