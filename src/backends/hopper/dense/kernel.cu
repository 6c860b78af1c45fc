// Each format has its own path, with few branches: one that is taken costs as much as thirty instructions.
// params.h has the idea.
#include "backends/hopper/dense/consumer.cuh"
#include "backends/hopper/dense/expander.cuh"
#include "backends/hopper/dense/producer.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper::dense {
namespace {

// A warp sets its barriers up one after another, so all the consumers share them.
__device__ __forceinline__ void set_up(const Block& block) {
  const int readers = block.share.stage_strips;  // wgmma takes whole warpgroups
  if (block.warp == kWarps) {
    ptx::prefetch_tensor_map(block.problem.map);
    if (lane() < kMaxNormTokens * kWarps / 4) reinterpret_cast<float4*>(block.header().squares)[lane()] = {};
    block.progress() = Progress::waiting;
  } else if (const int stage = lane() * kWarps + block.warp; stage < kBarriers) {
    block.full(stage).init(block.problem.expands() ? block.share.strips : 1);
    block.empty(stage).init(is_four_bit(block.problem.ring_format) ? readers : round_up(readers, 4));
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
}

__global__ void __maxnreg__(64) dense_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  gpu::launch_dependents();
  const Problem& problem = params.problems[blockIdx.x >= params.problems[1].first_block];
  const int index = static_cast<int>(blockIdx.x) - problem.first_block;
  if (index >= problem.blocks) {  // it only holds its SM's place in the chain
    if (params.leads) pass_turn(params.turn);
    return gpu::grid_dependency_wait();
  }

  const Block block(bytes, problem, index);
  set_up(block);
  if (block.warp == kWarps) {
    if (params.leads) await_turn(params.turn, block.progress());
    problem.expands() ? prefetch_lines(block) : Producer(block).run();
    if (params.leads) pass_turn(params.turn);
    return;
  }
  if (problem.expands() && !Expander(block).run(params.norm)) return;
  switch (problem.ring_format) {
    case Format::bf16: return ChainConsumer<Format::bf16>(block).run(params.norm);
    case Format::nvfp4: return ChainConsumer<Format::nvfp4>(block).run(params.norm);
    case Format::mxfp4: return ChainConsumer<Format::mxfp4>(block).run(params.norm);
    case Format::int4: return ChainConsumer<Format::int4>(block).run(params.norm);
    default: return Fp8Consumer(block).run(params.norm);
  }
}

}  // namespace

void launch(const Params& planned, Stream stream) {
  Params params = planned;
  if (params.leads) params.turn = Turn::next();
  for (Problem& problem : params.problems) {
    if (problem.blocks > 0) problem.map = map_half_strips(problem.gemm.weights, kTileBlocks);
  }
  const size_t shared_bytes = params.leads ? kLeadingBytes : kFollowingBytes;
  gpu::launch(dense_kernel, {dim3(params.blocks), kThreads, shared_bytes, 1, true}, stream, params);
}

}  // namespace expertly::hopper::dense
