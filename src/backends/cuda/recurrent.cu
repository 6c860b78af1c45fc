// The recurrence token by token. A thread block keeps one head's state in registers, so decoding reads and
// writes it once, with the convolution, the norms and the gates fused around that.
#include "backends/cuda/bf16.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kTileTokens = kThreads / 32;  // a warp normalises each
constexpr int kKeyLanes = 8;                // that share a value column, each with an eighth of its keys

// Heads of up to 128 elements occupy only this many lanes in a GateOp.
struct HalfWarpTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 16); }
  __device__ static int size() { return 16; }
  __device__ static float sum(float value) {
    const unsigned half = 0xFFFFU << (threadIdx.x & 16);
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) value += __shfl_xor_sync(half, value, distance);
    return value;
  }
};

template <class Team>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ GateOp op) {
  launch_dependents_and_wait();
  const auto task = static_cast<int>((size_t{blockIdx.x} * kThreads + threadIdx.x) / Team::size());
  if (task < op.tokens * op.heads)
    gate_head(Team{}, op, op.y + int64_t{task} * op.width, task / op.heads, task % op.heads);
}

// Rows past the key width, and columns past the value width, stay zero.
template <int kKeys>
struct alignas(16) Tile {
  float queries[kTileTokens][kKeys], keys[kTileTokens][kKeys], decay[kTileTokens][kKeys];
  float values[kTileTokens][kMaxValueWidth];
  bf16 outputs[kTileTokens][kMaxValueWidth];
  float beta[kTileTokens];
  float skip;
};

// A thread's part of a state: four columns, and runs of four rows.
template <int kKeys>
class StatePart {
 public:
  __device__ StatePart(const RecurrentOp& op, int page, int head) {
    visit(op, max(page, 0), head, [&](float4& own, const float4* stored) {
      own = stored && page != StateSlots::kZero ? __ldcs(stored) : float4{};
    });
  }

  __device__ void save(const RecurrentOp& op, int page, int head) {
    visit(op, page, head, [](const float4& own, float4* stored) {
      if (stored) __stcs(stored, own);
    });
  }

  __device__ void take_token(Tile<kKeys>& tile, int t, bool predicts) {
    float4 prediction{};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four decay = four(tile.decay[t], run), key = four(tile.keys[t], run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float4& row = rows_[run][i];
        row = {row.x * decay.at[i], row.y * decay.at[i], row.z * decay.at[i], row.w * decay.at[i]};
        add_scaled(prediction, key.at[i], row);
      }
    }
    const float4 value = *reinterpret_cast<const float4*>(&tile.values[t][column()]);
    float4 error = value;
    if (predicts) add_scaled(error, -1, sum_over_keys(prediction));
    float4 update{};
    add_scaled(update, tile.beta[t], error);

    float4 output{};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four key = four(tile.keys[t], run), query = four(tile.queries[t], run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        add_scaled(rows_[run][i], key.at[i], update);
        add_scaled(output, query.at[i], rows_[run][i]);
      }
    }
    output = sum_over_keys(output);
    add_scaled(output, tile.skip, value);
    if (threadIdx.x % kKeyLanes == 0)
      *reinterpret_cast<uint2*>(&tile.outputs[t][column()]) = {pack_bf16(output.x, output.y),
                                                               pack_bf16(output.z, output.w)};
  }

 private:
  static constexpr int kRuns = kKeys / (4 * kKeyLanes);

  struct alignas(16) Four {
    float at[4];
  };

  __device__ static int column() { return static_cast<int>(threadIdx.x / kKeyLanes * 4); }
  __device__ static int first_row(int run) {
    return 4 * static_cast<int>(run * kKeyLanes + threadIdx.x % kKeyLanes);
  }
  __device__ static Four four(const float* values, int run) {
    return *reinterpret_cast<const Four*>(values + first_row(run));
  }

  __device__ static void add_scaled(float4& sum, float scale, const float4& x) {
    sum = {fmaf(scale, x.x, sum.x), fmaf(scale, x.y, sum.y), fmaf(scale, x.z, sum.z),
           fmaf(scale, x.w, sum.w)};
  }

  __device__ static float4 sum_over_keys(const float4& x) {
    return {sum_of_lanes<kKeyLanes>(x.x), sum_of_lanes<kKeyLanes>(x.y), sum_of_lanes<kKeyLanes>(x.z),
            sum_of_lanes<kKeyLanes>(x.w)};
  }

  // Calls body(registers, their place in the page), with null for those outside the state.
  template <class Body>
  __device__ void visit(const RecurrentOp& op, int page, int head, const Body& body) {
    // The offsets are opaque so that they are worked out here, and do not occupy registers all through the
    // loop.
    float* state = op.state(page, head) + ptx::opaque(column());
    const int first = ptx::opaque(first_row(0));
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int row = first + i / 4 * 4 * kKeyLanes + i % 4;
      const bool inside = row < op.key_width && column() < op.value_width;
      body(rows_[i / 4][i % 4], inside ? reinterpret_cast<float4*>(state + row * op.value_width) : nullptr);
    }
  }

  float4 rows_[kRuns][4];
};

template <int kKeys>
__device__ void normalize(const RecurrentOp& op, float* values, bool is_query) {
  float squares = 0;
#pragma unroll
  for (int i = WarpTeam::rank(); i < kKeys; i += 32) squares = fmaf(values[i], values[i], squares);
  const float scale = op.unit_scale(WarpTeam::sum(squares), is_query);
#pragma unroll
  for (int i = WarpTeam::rank(); i < kKeys; i += 32) values[i] *= scale;
}

struct RecurrentParams {
  RecurrentOp op;
  GateOp gate;  // with no heads for none
};

// The convolutions are in shared memory because the state needs the registers.
template <int kKeys>
struct Shared {
  Tile<kKeys> tile;
  Convolution convolutions[2 * kKeys + kMaxValueWidth];
};

template <int kKeys>
__global__ void __launch_bounds__(kThreads, kKeys > 128 ? 1 : 2)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& [tile, convolutions] = *reinterpret_cast<Shared<kKeys>*>(memory);
  const RecurrentOp& op = params.op;
  const StepSequence& sequence = op.sequences[blockIdx.x / op.heads];
  const auto head = static_cast<int>(blockIdx.x % op.heads);
  const auto thread = static_cast<int>(threadIdx.x);
  launch_dependents();

  // Fetch the state and the weights while the projection before this kernel still runs.
  StatePart<kKeys> state(op, sequence.state.from, head);
  for (int c = thread; c < op.channels(); c += kThreads) convolutions[c] = Convolution(op, sequence, head, c);
  if (op.key_width < kKeys || op.value_width < kMaxValueWidth) {
    for (int i = thread; i < sizeof(tile) / sizeof(uint4); i += kThreads)
      reinterpret_cast<uint4*>(&tile)[i] = {};
    __syncthreads();
  }
  if (thread == 0) tile.skip = op.skip ? op.skip[head] : 0;
  ptx::prefetch_l1(op.a_log + head);
  const int snapshot = tokens_before_snapshot(sequence);
  grid_dependency_wait();

  const auto save = [&](int page) {
    state.save(op, page, head);
    for (int c = thread; c < op.channels(); c += kThreads) convolutions[c].save(op, page, head, c);
  };
  for (int first = 0, count = 0; first < sequence.tokens; first += count) {
    count = min(kTileTokens, (first < snapshot ? snapshot : sequence.tokens) - first);
    const int token = sequence.first_token + first;

    // Convolve, and work out the gates. The last threads have the fewest channels, so they take the gates.
    for (int c = thread; c < op.channels(); c += kThreads) {
      const int part = min(c / op.key_width, 2);
      float* to = (part == 0   ? tile.queries[0]
                   : part == 1 ? tile.keys[0]
                               : tile.values[0]) +
                  c - part * op.key_width;
      Convolution convolution = convolutions[c];
      for (int t = 0; t < count; ++t)
        to[t * (part == 2 ? kMaxValueWidth : kKeys)] =
            convolution.next(static_cast<float>(*convolution.input(first + t)));
      convolutions[c] = convolution;
    }
    for (int i = kThreads - 1 - thread; i < count * op.key_width; i += kThreads) {
      const int t = i / op.key_width, channel = i % op.key_width;
      const float time = op.time_of(token + t, head, channel);
      if (channel == 0) tile.beta[t] = op.beta_of(token + t, head);
      tile.decay[t][channel] = expf(op.log_decay(expf(op.a_log[head]), time));
    }
    __syncthreads();
    if (const int t = thread / 32; t < count && op.rule == RecurrentOp::Rule::delta) {
      normalize<kKeys>(op, tile.queries[t], true);
      normalize<kKeys>(op, tile.keys[t], false);
    }
    __syncthreads();

    // A warp has whole columns of the state, so the tokens need no barrier between them.
    if (thread / 32 * 16 < op.value_width) {
#pragma unroll 1
      for (int t = 0; t < count; ++t) state.take_token(tile, t, op.rule == RecurrentOp::Rule::delta);
    }
    if (first + count == snapshot) save(sequence.state.snapshot);
    if (first + count == sequence.tokens) save(sequence.state.to);
    __syncthreads();

    if (const int t = thread / 16; t < count && params.gate.heads > 0) {
      gate_head(HalfWarpTeam{}, params.gate, tile.outputs[t], token + t, head);
    } else if (t < count) {
      for (int c = thread % 16; c < op.value_width; c += 16)
        op.y[(int64_t{token + t} * op.heads + head) * op.value_width + c] = tile.outputs[t][c];
    }
  }
}

template <int kKeys>
void launch_with(const RecurrentParams& params, int sequences, Stream stream) {
  static_assert(sizeof(Shared<kKeys>) <= Card::kMinSharedBytes);
  launch(recurrent_kernel<kKeys>, {dim3(sequences * params.op.heads), kThreads, sizeof(Shared<kKeys>)},
         stream, params);
}

}  // namespace

void gate(const GateOp& op, Stream stream) {
  const int lanes = op.width <= kMaxValueWidth ? 16 : 32;
  const dim3 blocks(ceil_div(int64_t{op.tokens} * op.heads * lanes, kThreads));
  launch(lanes == 16 ? gate_kernel<HalfWarpTeam> : gate_kernel<WarpTeam>, {blocks, kThreads}, stream, op);
}

bool can_gate(const RecurrentOp& op, const GateOp& gate) {
  return gate.y == op.y && gate.tokens == op.tokens && gate.heads == op.heads && gate.width == op.value_width;
}

void recur(const RecurrentOp& op, int sequences, const GateOp* gate, Stream stream) {
  const RecurrentParams params{op, gate ? *gate : GateOp{}};
  (op.key_width <= 128 ? launch_with<128> : launch_with<kMaxKeyWidth>)(params, sequences, stream);
}

}  // namespace expertly::gpu
