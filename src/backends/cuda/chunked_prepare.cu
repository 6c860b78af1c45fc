// The parts of the chunked recurrence that need no state: the convolution, and each chunk's T and P.
#include "backends/cuda/bf16.cuh"
#include "backends/cuda/chunked.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu::chunked {
namespace {

constexpr int kWarps = 2;
constexpr int kConvolvedTokens = 64;  // by one warp, which pays for reading its taps

// A lane's four channels of a row.
struct Four {
  float at[4];

  __device__ static Four of(uint2 words) {
    return {{__uint_as_float(words.x << 16), __uint_as_float(words.x & 0xFFFF0000),
             __uint_as_float(words.y << 16), __uint_as_float(words.y & 0xFFFF0000)}};
  }
  __device__ static uint2 read(const bf16* from) { return *reinterpret_cast<const uint2*>(from); }

  // Stores each value times factor(its index).
  template <class Factor>
  __device__ void store(bf16* to, const Factor& factor) const {
    *reinterpret_cast<uint2*>(to) = {pack_bf16(at[0] * factor(0), at[1] * factor(1)),
                                     pack_bf16(at[2] * factor(2), at[3] * factor(3))};
  }
};

// A warp takes 128 channels, which is a whole query or key.
__global__ void __launch_bounds__(32 * kWarps) convolve_kernel(const __grid_constant__ Params params) {
  constexpr int kInFlight = 8;
  const RecurrentOp& op = params.op;
  const Span<kConvolvedTokens> span(op, static_cast<int>(blockIdx.y));
  const StepSequence& sequence = op.sequences[span.sequence];
  const int first = max(span.first, 0), end = min(span.first + kConvolvedTokens, sequence.tokens);
  const auto column = static_cast<int>(4 * (blockIdx.x * blockDim.x + threadIdx.x));
  launch_dependents_and_wait();
  if (first >= end || column >= params.width) return;

  const int all_keys = op.key_heads * kKeys;
  const int part = min(column / all_keys, 2);
  const int in_part = column - part * all_keys;
  const int head = part == 2 ? in_part / op.value_width : in_part / kKeys * (op.heads / op.key_heads);
  const int channel = part * kKeys + in_part % (part == 2 ? op.value_width : kKeys);
  Convolution convolutions[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    convolutions[i] = Convolution(op, sequence, head, channel + i);
    convolutions[i].skip_to(first);
  }

  const bool normalizes = part < 2 && op.rule == RecurrentOp::Rule::delta;
  for (int index = first; index < end; index += kInFlight) {
    uint2 inputs[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t)
      inputs[t] = Four::read(convolutions[0].input(min(index + t, end - 1)));
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      Four values = Four::of(inputs[t]);
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values.at[i] = convolutions[i].next(values.at[i]);
        squares = fmaf(values.at[i], values.at[i], squares);
      }
      const float scale = normalizes ? op.unit_scale(WarpTeam::sum(squares), part == 0) : 1;
      if (index + t < end)
        values.store(params.rows + int64_t{sequence.first_token + index + t} * params.width + column,
                     [&](int) { return scale; });
    }
  }
}

// One warp's shared memory. <a, b> is a's rows times those of `column_keys`.
template <bool kByChannel>
struct Workspace {
  Rows<kKeys> queries, keys[kByChannel ? 2 : 1];
  alignas(16) float a[kTokens][kTokens];
  float g[kTokens], beta[kTokens];

  __device__ Rows<kKeys>& column_keys() { return keys[kByChannel ? 1 : 0]; }
};

struct Chunk {
  int head;
  int first_token;  // of row 0
  int begin, end;   // the rows that have tokens

  __device__ bool has(int row) const { return row >= begin && row < end; }
};

// The decay is one number for each token, and is applied to the products.
__device__ void stage_by_head(const Params& params, const Chunk& chunk, Workspace<false>& own,
                              Record& record) {
  const RecurrentOp& op = params.op;
  const int lane = WarpTeam::rank();
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int row = 2 * i + lane / 16, col = lane % 16 * 8;
    const int token = chunk.first_token + min(max(row, chunk.begin), chunk.end - 1);
    ptx::cp_async16(ptx::shared_address(&own.queries.at[row][col]), params.query(token, chunk.head) + col,
                    chunk.has(row));
    ptx::cp_async16(ptx::shared_address(&own.keys[0].at[row][col]), params.key(token, chunk.head) + col,
                    chunk.has(row));
  }
  // exp of this is already zero. It keeps the differences of the sums exact enough.
  constexpr float kLeastLogDecay = -100;
  float g =
      chunk.has(lane)
          ? max(op.log_decay(expf(op.a_log[chunk.head]), op.time_of(chunk.first_token + lane, chunk.head)),
                kLeastLogDecay)
          : 0;
#pragma unroll
  for (int distance = 1; distance < kTokens; distance *= 2) {
    const float below = __shfl_up_sync(kAllLanes, g, distance);
    if (lane >= distance) g += below;
  }
  const float last = __shfl_sync(kAllLanes, g, kTokens - 1);
  if (lane < kTokens) {
    own.g[lane] = g;
    record.decays[lane] = __expf(g);
    record.decays[kTokens + lane] = __expf(last - g);
  }
  ptx::cp_async_wait_all();
}

// The decay differs by channel, so it must be in the operands: exp(G_i - G_j) is split at the middle of the
// chunk. A token's decay is cut off at exp(-9), far below BF16's rounding, and so each factor is within
// exp(72).
__device__ void stage_by_channel(const Params& params, const Chunk& chunk, Workspace<true>& own,
                                 Record& record) {
  constexpr float kLeastLogDecay = -9;
  const RecurrentOp& op = params.op;
  const int col = 4 * WarpTeam::rank();
  const float rate = expf(op.a_log[chunk.head]);
  const auto nearest = [&](int row) { return min(max(row, chunk.begin), chunk.end - 1); };
  const float* bias = op.time_bias + chunk.head * kKeys + col;
  const bf16* times = op.time_step.at(chunk.first_token, chunk.head) + col;
  bf16* queries = params.query(chunk.first_token, chunk.head) + col;
  bf16* keys = params.key(chunk.first_token, chunk.head) + col;
  bf16* late_keys = params.late_key(chunk.first_token, chunk.head) + col;

  uint2 inputs[3][kTokens];  // time steps, queries and keys
#pragma unroll
  for (int row = 0; row < kTokens; ++row) {
    inputs[0][row] = Four::read(times + nearest(row) * op.time_step.stride);
    inputs[1][row] = chunk.has(row) ? Four::read(queries + row * params.width) : uint2{};
    inputs[2][row] = chunk.has(row) ? Four::read(keys + row * params.width) : uint2{};
  }
  float g[kTokens][4];  // in units of log 2
#pragma unroll
  for (int row = 0; row < kTokens; ++row) {
    const Four time = Four::of(inputs[0][row]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float step = max(op.log_decay(rate, time.at[i] + bias[i]), kLeastLogDecay);
      g[row][i] = fmaf(chunk.has(row) ? step : 0, 1.44269504F, row > 0 ? g[row - 1][i] : 0);
    }
  }
  const auto& middle = g[kTokens / 2 - 1];
  Four first_half, second_half;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    first_half.at[i] = ptx::exp2_approx(middle[i]);
    second_half.at[i] = ptx::exp2_approx(g[kTokens - 1][i] - middle[i]);
    record.decays[col + i] = first_half.at[i] * second_half.at[i];
  }
#pragma unroll
  for (int row = 0; row < kTokens; ++row) {
    const Four query = Four::of(inputs[1][row]), key = Four::of(inputs[2][row]);
    Four since_middle, until_middle;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      since_middle.at[i] = ptx::exp2_approx(g[row][i] - middle[i]);
      until_middle.at[i] = ptx::exp2_approx(middle[i] - g[row][i]);
    }
    query.store(&own.queries.at[row][col], [&](int i) { return since_middle.at[i]; });
    key.store(&own.keys[0].at[row][col], [&](int i) { return since_middle.at[i]; });
    key.store(&own.keys[1].at[row][col], [&](int i) { return until_middle.at[i]; });
    if (!chunk.has(row)) continue;
    const auto since_start = [&](int i) { return first_half.at[i] * since_middle.at[i]; };
    query.store(queries + row * params.width, since_start);
    key.store(keys + row * params.width, since_start);
    key.store(late_keys + row * op.heads * kKeys,
              [&](int i) { return until_middle.at[i] * second_half.at[i]; });
  }
}

// A warp takes one chunk of one head.
template <bool kByChannel>
__global__ void __launch_bounds__(32 * kWarps) prepare_kernel(const __grid_constant__ Params params) {
  __shared__ Workspace<kByChannel> workspaces[kWarps];
  Workspace<kByChannel>& own = workspaces[threadIdx.x / 32];
  const RecurrentOp& op = params.op;
  const Span<kTokens> span(op, static_cast<int>(blockIdx.y));
  const StepSequence& sequence = op.sequences[span.sequence];
  const Chunk chunk{static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32),
                    sequence.first_token + span.first, max(-span.first, 0),
                    min(sequence.tokens - span.first, kTokens)};
  const int lane = WarpTeam::rank();
  launch_dependents_and_wait();
  if (chunk.begin >= chunk.end || chunk.head >= op.heads) return;

  Record& record = params.records[size_t{blockIdx.y} * op.heads + chunk.head];
  const float beta = chunk.has(lane) ? op.beta_of(chunk.first_token + lane, chunk.head) : 0;
  if constexpr (kByChannel) {
    stage_by_channel(params, chunk, own, record);
  } else {
    stage_by_head(params, chunk, own, record);
  }
  if (lane < kTokens) own.beta[lane] = beta;
  __syncwarp();

  // <k, k> and <q, k>. Above the diagonal they may overflow, so that part is chosen away and not multiplied
  // away.
  Sums kk, qk;
#pragma unroll
  for (int col = 0; col < kKeys; col += 16) {
    uint32_t columns[4], rows[4];
    own.column_keys().load(columns, col);
    own.keys[0].load(rows, col);
    kk.add_product({rows[0], rows[2], rows[1], rows[3]}, columns);
    own.queries.load(rows, col);
    qk.add_product({rows[0], rows[2], rows[1], rows[3]}, columns);
  }
  const auto decayed = [&](float sum, int i, int j) {
    return kByChannel ? sum : sum * __expf(own.g[i] - own.g[j]);
  };
  const bool predicts = op.rule == RecurrentOp::Rule::delta;
  kk.for_each([&](float sum, int i, int j) {
    own.a[i][j] = j < i && predicts ? own.beta[i] * decayed(sum, i, j) : 0;
  });
  qk.for_each([&](float sum, int i, int j) { record.p[i][j] = bf16(j <= i ? decayed(sum, i, j) : 0); });
  __syncwarp();

  // Forward substitution, with a lane for each column of T.
  if (lane >= kTokens) return;
  float column[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    column[i] = i == lane ? beta : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) column[i] = fmaf(-own.a[i][j], column[j], column[i]);
    record.t[i][lane] = bf16(column[i]);
  }
}

}  // namespace

void convolve(const Params& params, Stream stream) {
  const dim3 blocks(ceil_div(params.width, 128 * kWarps), Span<kConvolvedTokens>::count(params.op));
  launch(convolve_kernel, {blocks, 32 * kWarps}, stream, params);
}

void prepare(const Params& params, Stream stream) {
  const dim3 blocks(ceil_div(params.op.heads, kWarps), Span<kTokens>::count(params.op));
  launch(params.op.decays_by_channel ? prepare_kernel<true> : prepare_kernel<false>, {blocks, 32 * kWarps},
         stream, params);
}

}  // namespace expertly::gpu::chunked

void expertly::gpu::convolve_prompts(const RecurrentOp& op, std::byte* scratch, Stream stream) {
  Carver memory(scratch);
  chunked::convolve({memory, op}, stream);
}
