// The MoE layer as one persistent kernel: tasks.h has the idea.
#include "backends/hopper/gemm.h"
#include "backends/mega/claim.cuh"
#include "backends/mega/plan.h"
#include "backends/mega/work.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::mega {
namespace {

__device__ int lent_counters[kLentSets][kLentLayout.size()];

template <class L>
__global__ void __launch_bounds__(L::Shared::kThreads, L::Shared::kBlocksPerSm)
    layer_kernel(const __grid_constant__ LayerParams params) {
  auto& memory = hopper::block_memory<typename L::Memory>();
  if (threadIdx.x < kGemms && params.gemms[threadIdx.x].k_tiles > 0)
    ptx::prefetch_tensor_map(params.gemms[threadIdx.x].map);
  memory.init();
  __syncthreads();
  hopper::take_roles<typename L::Shared>(
      memory, [&](auto& producer) { produce_tasks<L>(params, memory, producer); },
      [&](hopper::ThreadCoords coords) { consume_tasks<L>(params, memory, coords); });
}

template <class L>
const gpu::Schedule& add_gemm(LayerParams& params, Phase phase, const gpu::Gemm& gemm) {
  hopper::GemmParams& gemm_params = params.gemms[gemm_of(phase)];
  L::with_config(gemm, [&]<class C> { gemm_params = hopper::describe_gemm<C>(gemm, C::kTokens); });
  params.tasks[phase] = gemm.routed.given() ? gemm_params.schedule.row_tiles : gemm_params.schedule.tiles();
  return gemm_params.schedule;
}

// Returns how often the first GEMM raises each token tile's signal.
template <class L>
int add_mlp(LayerParams& params, Phase up, Phase down, const gpu::MlpPlan& mlp) {
  const int row_tiles = add_gemm<L>(params, up, mlp.up).row_tiles;
  add_gemm<L>(params, down, mlp.down);
  params.requantize[up == Phase::up] = mlp.requantize;
  const int groups = ceil_div(mlp.up.weights.rows, kScaleBlock);
  params.inner_groups = max(params.inner_groups, groups);
  return mlp.requantize.rows > 0 ? groups : row_tiles;
}

template <class L>
LayerParams describe_layer(const Plan& plan, int blocks) {
  LayerParams params{.max_polls = 1U << 26,
                     .shares_gpu = plan.exchange.peers.sharers > 1,
                     .quantize = plan.experts.mlp.quantize,
                     .sort = plan.experts.sort,
                     .combine = plan.experts.combine,
                     .exchange = plan.exchange};
  TaskList& tasks = params.tasks;
  if (plan.route) {
    add_gemm<L>(params, Phase::router, plan.router);
    params.route = *plan.route;
    params.routing_warps = min<int>(L::kConsumerThreads / 32,
                                    L::Shared::kStageBytes / sizeof(uint32_t) / route_words(*plan.route));
    tasks[Phase::route] = ceil_div(plan.route->tokens, params.routing_warps);
  }
  if (plan.shared) {
    tasks.shared_inner_parts = add_mlp<L>(params, Phase::shared_up, Phase::shared_down, *plan.shared);
    tasks.shared_token_tiles = params.gemms[gemm_of(Phase::shared_up)].schedule.token_tiles();
    tasks.shared_quantized = plan.shared->quantize.rows > 0;
  }
  tasks.inner_parts = add_mlp<L>(params, Phase::up, Phase::down, plan.experts.mlp);

  // Tasks other than GEMMs are many and short, so that no block is left with a long queue of them.
  const auto tasks_for = [&](int64_t pieces, int each) {
    return static_cast<int>(min<int64_t>(ceil_div(pieces, each), 16 * blocks));
  };
  tasks[Phase::quantize] = tasks_for(params.quantize.groups(), L::kConsumerThreads / gpu::kQuantizeLanes);
  tasks[Phase::sum] = tasks_for(params.combine.pieces(), L::kConsumerThreads / 32);
  tasks[Phase::sort] = min(ceil_div(params.sort.pairs, 1024), 32);
  if (plan.exchange.peers.size > 0) {
    tasks[Phase::offer] =
        tasks_for(max<int64_t>(plan.exchange.own_pairs, plan.exchange.own_pieces / 2), L::kConsumerThreads);
    tasks[Phase::dispatch_barrier] = tasks[Phase::combine_barrier] = 1;
    tasks[Phase::sum] = max(tasks[Phase::sum], 1);  // which keeps the rank barriers in order
    if (plan.exchange.peers.gathered > 0) {
      tasks[Phase::gather_barrier] = 1;
      tasks[Phase::gather] = tasks_for(plan.exchange.y_pieces, 2 * L::kConsumerThreads);
    }
    tasks[Phase::pull] = kPulls;
    tasks.pull_lead = gpu::Band::kTokens / L::Own::kTokens + ceil_div(blocks, tasks[Phase::up]);
    params.max_polls = UINT32_MAX;  // over ten minutes, which outlasts the wait for a peer
  }
  return params;
}

template <class L>
void launch_as(const Plan& plan, std::optional<int> wanted_blocks, Stream stream) {
  // Blocks spread out before they share an SM, so a rank that must leave SMs free has one block for each.
  const int sharers = plan.exchange.peers.sharers;
  const int blocks = wanted_blocks.value_or(sharers > 1 ? multiprocessor_count() / sharers
                                                        : multiprocessor_count() * L::Shared::kBlocksPerSm);
  LayerParams params = describe_layer<L>(plan, blocks);
  const bool small = plan.layout.signals <= kLentLayout.signals &&
                     (!L::Own::kFp8Tokens || plan.layout.arrivals <= kLentLayout.arrivals);
  const int set = small ? borrow_counters(stream) : -1;
  params.lent = set >= 0;
  if (params.lent) {
    void* sets = nullptr;
    EX_CUDA(cudaGetSymbolAddress(&sets, lent_counters));
    params.counters = static_cast<int*>(sets) + set * kLentLayout.size();
    params.layout = kLentLayout;
  } else {
    params.counters = plan.counters;
    params.layout = plan.layout;
    EX_CUDA(cudaMemsetAsync(plan.counters, 0, plan.layout.size() * sizeof(int),
                            static_cast<cudaStream_t>(stream)));
  }
  gpu::launch(layer_kernel<L>, {dim3(blocks), L::Shared::kThreads, sizeof(typename L::Memory)}, stream,
              params);
}

}  // namespace

template <Format kFormat>
void launch_layer(const Plan& plan, std::optional<int> blocks, Stream stream) {
  if (static_cast<Form>(plan.experts.mlp.tiling.id) == Form::streaming)
    return launch_as<Layer<kFormat, Form::streaming>>(plan, blocks, stream);
  launch_as<Layer<kFormat, Form::medium>>(plan, blocks, stream);
}

template void launch_layer<Format::EX_KERNEL_FORMAT>(const Plan&, std::optional<int>, Stream);

}  // namespace expertly::mega
