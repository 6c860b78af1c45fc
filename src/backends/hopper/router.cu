// A thread block has eight rows and some tokens, and a warp has a slice of the columns. It holds those
// weights in registers before the tokens exist. A slice is also what a warp makes of the norm, so the warps
// meet only to add their squares, and then their sums.
#include "backends/hopper/router.h"

#include "backends/cuda/launch.cuh"
#include "backends/hopper/norm.cuh"
#include "backends/hopper/products.h"
#include "backends/ptx/mma.cuh"

namespace expertly::hopper::router {
namespace {

constexpr int kRows = 8;
constexpr int kMaxTokens = 8;  // of a thread block
constexpr int kMaxNormTokens = 4;
constexpr int kLatentTokens = 16;  // so few take no longer than their latency, however the blocks fall
constexpr int kSliceCols = kSliceBlocks * block_cols(Format::bf16);
constexpr int kMaxSlices = 3 * kNormWarps;
static_assert(kSliceCols == 8 * 32);

struct Params {
  const bf16* weights;
  const bf16* x;
  float2* y;
  int rows, cols, slices, tokens;
  NormOp norm;
};

// A slice of eight rows or tokens, as mma.sync takes it. An instruction's sum does not depend on the order of
// its 16 columns, so a lane takes four neighbours.
struct Slice {
  uint2 fours[kSliceCols / 16] = {};

  // `row` is the one that this lane's quad has.
  __device__ __forceinline__ void fetch(const bf16* row, int slice, int cols) {
    const int first = slice * kSliceCols + gpu::WarpTeam::rank() % 4 * 4;
#pragma unroll
    for (int i = 0; i < kSliceCols / 16; ++i) {
      fours[i] = {};
      ptx::load_past_l1_if(16 * i < cols - first, reinterpret_cast<const uint2*>(row + first) + 4 * i,
                           fours[i]);
    }
  }

  // Of these weights and token lane / 4, a lane gets two neighbouring rows' sums.
  template <class Token>
  __device__ __forceinline__ float2 times(const Token& own_four) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kSliceCols / 16; ++i) {
      const uint2 four = own_four(i);
      ptx::mma_bf16(sums, {four.x, 0, four.y, 0}, fours[i].x, fours[i].y);
    }
    return {sums[0], sums[1]};
  }
};

template <int kTokens>
class Block {
 public:
  __device__ explicit Block(const Params& params)
      : params_(params), first_token_(kTokens * static_cast<int>(blockIdx.y)) {
    const int row = kRows * static_cast<int>(blockIdx.x) + lane() % 4 * 2;
    const int token = first_token_ + lane() / 4;
    const bool stores = lane() / 4 < kTokens && token < params.tokens && row < params.rows;
    y_ = ptx::opaque(stores ? params.y + (token * params.rows + row) / 2 : nullptr);
  }

  __device__ static int warp() { return gpu::BlockTeam::rank() / 32; }
  __device__ static int lane() { return gpu::WarpTeam::rank(); }

  // A token past the last repeats it.
  __device__ int token(int index) const { return ::min(first_token_ + index, params_.tokens - 1); }

  __device__ const bf16* own_weights() const {
    return params_.weights +
           ::min(kRows * static_cast<int>(blockIdx.x) + lane() / 4, params_.rows - 1) * params_.cols;
  }

  // Adds the slices' sums in order, once the block has left them.
  template <int kSlices>
  __device__ __forceinline__ void store(const float2 (&sums)[kSlices][32]) const {
    __syncthreads();
    if (warp() > 0) return;
    float2 total{};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float2 own = slice < params_.slices ? sums[slice][lane()] : float2{};
      total = {total.x + own.x, total.y + own.y};
    }
    if (y_) *y_ = total;
  }

 private:
  const Params& params_;
  int first_token_;
  float2* y_;
};

__global__ void __maxnreg__(96) router_kernel(const __grid_constant__ Params params) {
  __shared__ float2 sums[kMaxSlices][32];
  gpu::launch_dependents();
  const Block<kMaxTokens> block(params);
  const bf16* x = params.x + block.token(block.lane() / 4) * params.cols;
#pragma unroll 1
  for (int slice = block.warp(); slice < params.slices; slice += gpu::BlockTeam::size() / 32) {
    Slice weights, tokens;
    weights.fetch(block.own_weights(), slice, params.cols);
    gpu::grid_dependency_wait();
    tokens.fetch(x, slice, params.cols);
    sums[slice][block.lane()] = weights.times([&](int i) { return tokens.fours[i]; });
  }
  block.store(sums);
}

template <int kTokens>
__global__ void __maxnreg__(kTokens > 1 ? 128 : 80)
    normed_router_kernel(const __grid_constant__ Params params) {
  __shared__ uint4 tokens[kTokens][32 * kNormWarps + 2];  // padded to spread over the banks
  __shared__ float2 sums[kNormWarps][32];
  __shared__ WarpSquares squares[kTokens];
  gpu::launch_dependents();
  const Block<kTokens> block(params);
  Slice weights;
  weights.fetch(block.own_weights(), block.warp(), params.cols);
  if (threadIdx.x < kTokens) squares[threadIdx.x] = {};
  __syncthreads();

  const ColumnNorm norm(params.norm, blockIdx.x == 0);
  const auto* own = reinterpret_cast<const uint2*>(tokens[block.lane() / 4 % kTokens] + 32 * block.warp()) +
                    block.lane() % 4;
  ColumnNorm::Inputs inputs[kTokens];
  gpu::Floats values[kTokens];
  gpu::grid_dependency_wait();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) norm.fetch(block.token(i), inputs[i]);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) values[i] = norm.add(block.token(i), inputs[i], squares[i]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    tokens[i][threadIdx.x] = norm.finish(block.token(i), values[i], squares[i]);
  __syncwarp();
  sums[block.warp()][block.lane()] = weights.times([&](int i) { return own[4 * i]; });
  block.store(sums);
}

int row_blocks(const LinearOp& product) { return ceil_div(product.weights.rows, kRows); }

}  // namespace

bool suits(const LinearOp& product) {
  // The experts' blocks start early on the SMs that the router leaves free.
  const bool fits = row_blocks(product) * ceil_div(product.tokens, kMaxTokens) <= multiprocessor_count() / 2;
  return product.tokens > 0 && product.tokens <= (fits ? kFewTokens : kLatentTokens) &&
         product.weights.cols <= kMaxSlices * kSliceCols;
}

// Each block reads the tokens' streams, which are three times as large as x.
bool takes_in(const LinearOp& product, const NormOp& norm) {
  const int blocks = row_blocks(product) * ceil_div(product.tokens, kMaxNormTokens);
  return suits(product) && can_repeat(norm) && makes_inputs(norm, gemm_of(product)) &&
         product.tokens <= kLatentTokens && blocks <= 2 * multiprocessor_count();
}

void launch(const LinearOp& product, const NormOp* norm, Stream stream) {
  const Weights& weights = product.weights;
  const int slices = ceil_div(weights.cols, kSliceCols);
  const Params params{reinterpret_cast<const bf16*>(weights.codes),
                      product.x,
                      static_cast<float2*>(product.y),
                      weights.rows,
                      weights.cols,
                      slices,
                      product.tokens,
                      norm ? *norm : NormOp{}};
  const auto launch_as = [&](auto* kernel, int block_tokens) {
    const dim3 blocks(row_blocks(product), ceil_div(product.tokens, block_tokens));
    gpu::launch(kernel, {blocks, 32 * ceil_div(slices, ceil_div(slices, kNormWarps)), 0, 1, true}, stream,
                params);
  };
  if (!norm) return launch_as(router_kernel, kMaxTokens);
  // As few tokens as give each block an SM.
  const int each = ceil_div(product.tokens, max(multiprocessor_count() / row_blocks(product), 1));
  if (each == 1) return launch_as(normed_router_kernel<1>, 1);
  if (each == 2) return launch_as(normed_router_kernel<2>, 2);
  launch_as(normed_router_kernel<kMaxNormTokens>, kMaxNormTokens);
}

}  // namespace expertly::hopper::router
