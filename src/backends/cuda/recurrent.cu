// The recurrence token by token. A thread block keeps one head's state in registers, so decoding reads and
// writes it once, with the convolution, the norms and the gates fused around that.
#include "backends/cuda/bf16.cuh"
#include "backends/cuda/half_warp.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent.h"
#include "backends/ptx/evict.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kTileTokens = 8;
constexpr int kKeyLanes = 8;  // that share a value column, each with an eighth of its keys

// Rows past the key width, and columns past the value width, stay zero.
template <int kKeys>
struct alignas(16) Tile {
  float queries[kTileTokens][kKeys], keys[kTileTokens][kKeys], decay[kTileTokens][kKeys];
  float values[kTileTokens][kMaxValueWidth];
  float gates[kTileTokens][kMaxValueWidth];
  bf16 outputs[kTileTokens][kMaxValueWidth];
  float beta[kTileTokens];
  float skip, rate;
  alignas(16) float time_bias[kKeys], gain[kMaxValueWidth];
};

// A thread's part of a state: four columns, and runs of four rows. Neighbouring lanes have neighbouring
// columns, so that they read and write whole sectors.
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
      if (stored) ptx::store_streaming(stored, own);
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
    if (key_lane() == 0)
      *reinterpret_cast<uint2*>(&tile.outputs[t][column()]) = {pack_bf16(output.x, output.y),
                                                               pack_bf16(output.z, output.w)};
  }

 private:
  static constexpr int kRuns = kKeys / (4 * kKeyLanes);
  static constexpr int kColumnLanes = 32 / kKeyLanes;

  struct alignas(16) Four {
    float at[4];
  };

  __device__ static int key_lane() { return WarpTeam::rank() / kColumnLanes; }
  __device__ static int column() {
    return 4 * static_cast<int>(threadIdx.x / 32 * kColumnLanes + threadIdx.x % kColumnLanes);
  }
  __device__ static int first_row(int run) { return 4 * (run * kKeyLanes + key_lane()); }
  __device__ static Four four(const float* values, int run) {
    return *reinterpret_cast<const Four*>(values + first_row(run));
  }

  __device__ static void add_scaled(float4& sum, float scale, const float4& x) {
    sum = {fmaf(scale, x.x, sum.x), fmaf(scale, x.y, sum.y), fmaf(scale, x.z, sum.z),
           fmaf(scale, x.w, sum.w)};
  }

  __device__ static float4 sum_over_keys(float4 x) {
#pragma unroll
    for (int distance = 16; distance >= kColumnLanes; distance /= 2) {
      const auto both = [&](float own) { return own + __shfl_xor_sync(kAllLanes, own, distance); };
      x = {both(x.x), both(x.y), both(x.z), both(x.w)};
    }
    return x;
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
  GateOp gate;          // with no heads for none
  int sequences_ahead;  // half of those that the GPU runs at once
  bool leads_replays;   // it is the first of a step's
};

// The convolutions are in shared memory because the state needs the registers.
template <int kKeys>
struct Shared {
  Tile<kKeys> tile;
  Convolution convolutions[2 * kKeys + kMaxValueWidth];
};

// One head of one sequence. Decoding is a chain of latencies, so all that the step does not write is fetched
// while the projection before this kernel still runs, and a token's inputs are then fetched together.
template <int kKeys>
class Head {
 public:
  __device__ Head(const RecurrentParams& params, Shared<kKeys>& shared)
      : op_(params.op),
        gate_(params.gate),
        tile_(shared.tile),
        convolutions_(shared.convolutions),
        sequence_(op_.sequences[blockIdx.y]),
        sequences_ahead_(params.sequences_ahead),
        state_(op_, sequence_.state.from, head()) {}

  __device__ void run() {
    const int next_page = page_of_next_wave();
    fetch_weights();
    if (thread() == 0 && next_page != StateSlots::kZero) prefetch_state(next_page);
    const int snapshot = tokens_before_snapshot(op_, sequence_), tokens = op_.tokens_of(sequence_);
    if (!op_.replays()) grid_dependency_wait();
#pragma unroll 1
    for (int t = 1; t < min(tokens, kTileTokens); ++t) prefetch_token(t);

    for (int first = 0, count = 0; first < tokens; first += count) {
      count = min(kTileTokens, (first < snapshot ? snapshot : tokens) - first);
#pragma unroll 1
      for (int t = 0; t < count; ++t) stage_token(t, first + t, first + t + kTileTokens < tokens);
      __syncthreads();
      // A warp normalises a query or a key.
#pragma unroll 1
      for (int i = thread() / 32; i < 2 * count && predicts(); i += kThreads / 32)
        normalize<kKeys>(op_, i % 2 == 0 ? tile_.queries[i / 2] : tile_.keys[i / 2], i % 2 == 0);
      __syncthreads();
      // A warp has whole columns of the state, so the tokens need no barrier between them.
#pragma unroll 1
      for (int t = 0; t < count && thread() / 32 * 16 < op_.value_width; ++t)
        state_.take_token(tile_, t, predicts());
      __syncthreads();
      if (thread() / 16 < count && !op_.replays())
        write_output(thread() / 16, sequence_.first_token + first + thread() / 16);
#pragma unroll 1
      for (int end = 0; end < 2 && !op_.verifies(sequence_); ++end) {
        if (first + count == (end ? tokens : snapshot))
          save(end ? sequence_.state.to : sequence_.state.snapshot);
      }
      if (first + count < tokens) __syncthreads();
    }
  }

 private:
  static constexpr int kChannelsEach = ceil_div(2 * kKeys + kMaxValueWidth, kThreads);

  // What a thread reads of one token.
  struct Inputs {
    bf16 channels[kChannelsEach];
    bf16 time, beta, gate;
  };

  __device__ static int head() { return static_cast<int>(blockIdx.x); }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  // The last threads have the fewest channels, so they take the decay and the gate.
  __device__ static int column() { return kThreads - 1 - thread(); }
  __device__ bool predicts() const { return op_.rule == RecurrentOp::Rule::delta; }
  __device__ bool decays() const { return column() < op_.key_width; }
  __device__ bool gates() const { return gate_.heads > 0 && column() < op_.value_width; }

  __device__ void fetch_weights() {
    if (op_.key_width < kKeys || op_.value_width < kMaxValueWidth) {
      for (int i = thread(); i < sizeof(tile_) / sizeof(uint4); i += kThreads)
        reinterpret_cast<uint4*>(&tile_)[i] = {};
      __syncthreads();
    }
    const float rate = op_.a_log[head()], skip = op_.skip ? op_.skip[head()] : 0;
    const int key = min(column(), op_.key_width - 1);
    const float bias = op_.time_bias[op_.decays_by_channel ? head() * op_.key_width + key : head()];
    const float gain = gates() ? gate_.weight[head() * gate_.weight_step + column()] : 0;
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i) {
      if (const int c = thread() + i * kThreads; c < op_.channels())
        convolutions_[c] = Convolution(op_, sequence_, head(), c);
    }
    if (column() < kKeys) tile_.time_bias[column()] = bias;
    if (column() < kMaxValueWidth) tile_.gain[column()] = gain;
    if (thread() == 0) {
      tile_.rate = expf(rate);
      tile_.skip = skip;
    }
    __syncthreads();
  }

  // With many sequences, memory would idle while the resident blocks compute.
  __device__ int page_of_next_wave() const {
    const int later = static_cast<int>(blockIdx.y) + sequences_ahead_;
    return later < gridDim.y ? op_.sequences[later].state.from : StateSlots::kZero;
  }

  __device__ void prefetch_state(int page) const {
    ptx::bulk_prefetch_l2(op_.state(page, head()), sizeof(float) * op_.key_width * op_.value_width);
    const int inputs = Convolution::kPast * op_.channels();
    if (inputs % 8 == 0)
      ptx::bulk_prefetch_l2(op_.past_inputs + (int64_t{page} * op_.heads + head()) * inputs,
                            sizeof(bf16) * inputs);
  }

  // `fetch` takes an input's address, and the distance to the next token's.
  template <class Fetch>
  __device__ Inputs inputs_of(int index, const Fetch& fetch) const {
    const int token = sequence_.first_token + index;
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i)
      inputs.channels[i] = fetch(convolutions_[min(thread() + i * kThreads, op_.channels() - 1)].input(index),
                                 op_.query.x.stride);
    inputs.time = fetch(op_.time_step.at(token, head()) + (decays() && op_.decays_by_channel ? column() : 0),
                        op_.time_step.stride);
    inputs.beta = predicts() ? fetch(op_.beta.at(token, head()), op_.beta.stride) : inputs.time;
    inputs.gate = gates() ? fetch(gate_.gate.at(token, head()) + column(), gate_.gate.stride) : inputs.time;
    return inputs;
  }

  __device__ void prefetch_token(int index) const {
    inputs_of(index, [](const bf16* at, int64_t /*stride*/) {
      ptx::prefetch_l1(at);
      return bf16{};
    });
  }

  // The layout is RecurrentOp::replay's.
  __device__ void record(int index, const Inputs& inputs) const {
    bf16* to = op_.record_of(sequence_.first_token + index, head());
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i) {
      if (const int c = thread() + i * kThreads; c < op_.channels()) to[c] = inputs.channels[i];
    }
    if (column() < op_.time_steps()) to[op_.channels() + column()] = inputs.time;
    if (column() == 0) to[op_.channels() + op_.time_steps()] = inputs.beta;
  }

  // Convolves one token, and works out its decay, beta and gate.
  __device__ void stage_token(int t, int index, bool prefetches) {
    const Inputs inputs = inputs_of(index, [&](const bf16* at, int64_t stride) {
      if (prefetches) ptx::prefetch_l1(at + kTileTokens * stride);
      return *at;
    });
    if (op_.verifies(sequence_)) record(index, inputs);

#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i) {
      const int c = thread() + i * kThreads, keys = op_.key_width;
      if (c >= op_.channels()) break;
      float& to = c < keys       ? tile_.queries[t][c]
                  : c < 2 * keys ? tile_.keys[t][c - keys]
                                 : tile_.values[t][c - 2 * keys];
      to = convolutions_[c].next(static_cast<float>(inputs.channels[i]));
    }
    if (decays()) {
      const float biased = static_cast<float>(inputs.time) + tile_.time_bias[column()];
      tile_.decay[t][column()] = expf(op_.log_decay(tile_.rate, biased));
      if (column() == 0) tile_.beta[t] = op_.beta_from(biased, static_cast<float>(inputs.beta));
    }
    if (gates()) tile_.gates[t][column()] = gate_.factor(static_cast<float>(inputs.gate));
  }

  // Half a warp takes a token, with gate_head's arithmetic.
  __device__ void write_output(int t, int token) const {
    const int col = 8 * HalfWarpTeam::rank();
    float values[8];
    load_bf16x8(&tile_.outputs[t][col], values);
    if (gate_.heads > 0) {
      float squares = 0;
#pragma unroll
      for (const float value : values) squares = fmaf(value, value, squares);
      const float inverse_rms = gate_.inverse_rms(HalfWarpTeam::sum(squares));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = values[i] * tile_.gates[t][col + i] * (inverse_rms * tile_.gain[col + i]);
    }
    auto* y = reinterpret_cast<uint2*>(op_.y + (int64_t{token} * op_.heads + head()) * op_.value_width + col);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      if (col + i < op_.value_width)
        y[i / 4] = {pack_bf16(values[i], values[i + 1]), pack_bf16(values[i + 2], values[i + 3])};
    }
  }

  __device__ void save(int page) {
    state_.save(op_, page, head());
#pragma unroll 1
    for (int c = thread(); c < op_.channels(); c += kThreads) convolutions_[c].save(op_, page, head(), c);
  }

  const RecurrentOp& op_;
  const GateOp& gate_;
  Tile<kKeys>& tile_;
  Convolution* convolutions_;
  const StepSequence& sequence_;
  int sequences_ahead_;
  StatePart<kKeys> state_;
};

template <int kKeys>
constexpr int kBlocksPerSm = kKeys > 128 ? 1 : 2;

template <int kKeys>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kKeys>)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  extern __shared__ __align__(16) std::byte memory[];
  // The layers' replays share no memory, so they all run at once. Only the first waits for the step's
  // verdicts, and each of the others then ends no sooner than the one before it.
  if (params.leads_replays) grid_dependency_wait();
  launch_dependents();
  Head<kKeys>(params, *reinterpret_cast<Shared<kKeys>*>(memory)).run();
  if (params.op.replays() && blockIdx.x + blockIdx.y == 0) grid_dependency_wait();
}

template <int kKeys>
void launch_with(const RecurrentParams& params, int sequences, Stream stream) {
  static_assert(sizeof(Shared<kKeys>) <= Card::kMinSharedBytes);
  launch(recurrent_kernel<kKeys>, {dim3(params.op.heads, sequences), kThreads, sizeof(Shared<kKeys>)}, stream,
         params);
}

void launch_heads(RecurrentParams params, int sequences, Stream stream) {
  if (sequences == 0) return;
  params.sequences_ahead = ceil_div(multiprocessor_count() * kBlocksPerSm<128> / 2, params.op.heads);
  (params.op.key_width <= 128 ? launch_with<128> : launch_with<kMaxKeyWidth>)(params, sequences, stream);
}

}  // namespace

bool can_gate(const RecurrentOp& op, const GateOp& gate) {
  return gate.norm == GateOp::Norm::before && !gate.one_for_each_head && gate.y == op.y &&
         gate.tokens == op.tokens && gate.heads == op.heads && gate.width == op.value_width;
}

void recur(const RecurrentOp& op, int sequences, const GateOp* gate, Stream stream) {
  launch_heads({.op = op, .gate = gate ? *gate : GateOp{}}, sequences, stream);
}

void replay(const RecurrentOp& op, bool is_first, Stream stream) {
  launch_heads({.op = op, .leads_replays = is_first}, op.sequence_count, stream);
}

}  // namespace expertly::gpu
