// Each consumer has its own path, with few branches: one that is taken costs as much as thirty instructions.
// A kernel has only the consumers that its launch needs, for the reason in variants.cuh. params.h has the
// idea.
#include <algorithm>
#include <array>

#include "backends/hopper/dense/consumer.cuh"
#include "backends/hopper/dense/expander.cuh"
#include "backends/hopper/dense/producer.cuh"
#include "backends/hopper/tensor_maps.h"
#include "expertly/error.h"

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

// The last consumer needs no test.
template <class First, class... Rest>
__device__ __forceinline__ void consume(const Block& block, const NormOp& norm) {
  if constexpr (sizeof...(Rest) > 0) {
    if (!First::serves(block.problem)) return consume<Rest...>(block, norm);
  }
  First(block).run(norm);
}

template <class... Consumers>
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
  if (block.warp != kWarps) return consume<Consumers...>(block, params.norm);
  if (params.leads) await_turn(params.turn, block.progress());
  (Consumers::kExpands || ...) && problem.expands() ? prefetch_lines(block) : Producer(block).run();
  if (params.leads) pass_turn(params.turn);
}

struct Variant {
  bool (*serves)(const Problem&);
  void (*kernel)(Params);

  template <class... Consumers>
  static Variant of() {
    return {[](const Problem& problem) { return (Consumers::serves(problem) || ...); },
            dense_kernel<Consumers...>};
  }
};

// The smallest come first. A product's neighbour is usually like it, or in BF16.
template <class... Direct>
auto variants_with() {
  using Bf16 = ChainConsumer<Format::bf16>;
  using Nvfp4 = ExpandingConsumer<Format::nvfp4>;
  using Mxfp4 = ExpandingConsumer<Format::mxfp4>;
  using Int4 = ExpandingConsumer<Format::int4>;
  return std::array{Variant::of<Bf16>(),
                    Variant::of<Direct>()...,
                    Variant::of<Nvfp4>(),
                    Variant::of<Mxfp4>(),
                    Variant::of<Int4>(),
                    Variant::of<Direct, Bf16>()...,
                    Variant::of<Direct..., Nvfp4, Mxfp4, Int4>()};
}

}  // namespace

void launch(const Params& planned, LastVariant& last, Stream stream) {
  Params params = planned;
  if (params.leads) params.turn = Turn::next();
  for (Problem& problem : params.problems) {
    if (problem.blocks > 0) problem.map = map_half_strips(problem.gemm.weights, kTileBlocks);
  }
  static const auto variants =
      variants_with<Fp8Consumer<2>, Fp8Consumer<4>, Fp8Consumer<kMaxTokens>, ChainConsumer<Format::nvfp4>,
                    ChainConsumer<Format::mxfp4>, ChainConsumer<Format::int4>>();
  const auto suits = [&](const Variant& variant) {
    return std::ranges::all_of(params.problems,
                               [&](const Problem& own) { return own.blocks == 0 || variant.serves(own); });
  };
  // The variant that has every consumer is too large to be worth keeping.
  if (last.index + 1 == variants.size() || !suits(variants[last.index]))
    last.index = std::ranges::find_if(variants, suits) - variants.begin();
  if (last.index == variants.size()) throw Error("no dense kernel has these weight formats");
  const size_t shared_bytes = params.leads ? kLeadingBytes : kFollowingBytes;
  gpu::launch(variants[last.index].kernel, {dim3(params.blocks), kThreads, shared_bytes, 1, true}, stream,
              params);
}

}  // namespace expertly::hopper::dense
