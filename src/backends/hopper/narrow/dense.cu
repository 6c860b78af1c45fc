// A dense product on narrow tiles. Most of its instructions run only once, and come from L2, so the host
// works out all that it can.
#include "backends/hopper/narrow/consumer.cuh"
#include "backends/hopper/narrow/producers.cuh"
#include "backends/hopper/narrow/transposed.cuh"

namespace expertly::hopper::narrow {
namespace {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) narrow_kernel(const __grid_constant__ DenseParams params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const Problem& problem = params.problem;
  const gpu::Gemm& gemm = problem.gemm;
  gpu::launch_dependents();
  if (threadIdx.x == 0) ptx::prefetch_tensor_map(problem.map);
  const Ring<C> ring{SharedBytes(bytes), params.ring};
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  WeightProducer<C> weights(ring);
  ring.set_up(warp);
  weights.set_up(gemm.weights.format);
  __syncthreads();

  const int first_token = static_cast<int>(blockIdx.y) * ring.shape.tokens;
  const auto for_each_tile = [&](bool rehearses, const auto& body) {
    const int first = static_cast<int>(blockIdx.x) * params.block_units;
    const int end = ::min(first + params.block_units, problem.units);
#pragma unroll 1
    for (int next = first - (rehearses ? ring.shape.units : 0); next < end; next += ring.shape.units) {
      const int tokens = next < first ? 0 : ::min(gemm.tokens - first_token, ring.shape.tokens);
      const int unit = ::max(next, first);
      body(Tile{problem, static_cast<int>(blockIdx.z), tokens, unit, ::min(end - unit, ring.shape.units),
                gridDim.y > 1});
    }
  };
  if (warp == kWeightWarp) {
    for_each_tile(false, [&](const Tile& tile) {
      weights.fetch(tile, 0, [&](int k_tile) {
        if (k_tile > 0) weights.pause();
        return true;
      });
    });
    weights.finish();
  } else if (warp <= kTokenWarps) {
    TokenProducer<C> tokens(ring);
    if (gemm.x.rows) gpu::grid_dependency_wait();
    const auto x_row = [&](int token) {
      return gemm.x.rows ? gemm.x.rows[first_token + token] : first_token + token;
    };
    const auto wake = [&] {
      gpu::grid_dependency_wait();
      ring.woken() = true;
    };
    for_each_tile(false, [&](const Tile& tile) { tokens.fetch(tile, x_row, wake); });
    tokens.finish();
  } else if (warp >= 4) {
    // While the consumers have nothing else to do, an empty tile brings their stores' code into the cache.
    std::conditional_t<C::kTransposed, TransposedConsumer<C>, Consumer<C>> consumer(ring, warp);
    for_each_tile(
        true, [&](const Tile& tile) { consumer.run(tile, [&](int token) { return first_token + token; }); });
  }
}

template <Format kFormat, bool kDeep>
auto* kernel_for(const DenseParams& params) {
  const Outputs outputs = params.problem.outputs;
  if constexpr (is_fp8(kFormat)) {
    if (params.ring.transposed) return narrow_kernel<Config<kFormat, false, Outputs::plain, true>>;
  }
  if constexpr (kFormat == Format::bf16) {
    if (outputs == Outputs::floats) return narrow_kernel<Config<kFormat, kDeep, Outputs::floats>>;
  }
  return outputs == Outputs::plain ? narrow_kernel<Config<kFormat, kDeep, Outputs::plain>>
                                   : narrow_kernel<Config<kFormat, kDeep, Outputs::any>>;
}

}  // namespace

template <Format kFormat>
void launch_dense(const DenseParams& params, int row_blocks, Stream stream) {
  const RingShape& ring = params.ring;
  const gpu::Gemm& gemm = params.problem.gemm;
  const dim3 blocks(row_blocks, ceil_div(gemm.tokens, ring.tokens), gemm.weights.experts);
  constexpr bool kMayBeDeep = kFormat != Format::mxfp4_fp8;
  gpu::launch(ring.deep ? kernel_for<kFormat, kMayBeDeep>(params) : kernel_for<kFormat, false>(params),
              {blocks, (1 + ring.units) * kGroupThreads, static_cast<size_t>(ring.end()), 1, true}, stream,
              params);
}

template void launch_dense<Format::EX_KERNEL_FORMAT>(const DenseParams&, int, Stream);

}  // namespace expertly::hopper::narrow
