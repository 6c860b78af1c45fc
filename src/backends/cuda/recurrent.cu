// The recurrence token by token. A thread block keeps one head's state in registers, so decoding reads and
// writes it once, with the convolution, the norms and the gates fused around that.
#include "backends/cuda/bf16.cuh"
#include "backends/cuda/half_warp.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/quantize.cuh"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/recurrent_tile.cuh"
#include "backends/cuda/recurrent_widen.cuh"
#include "backends/ptx/evict.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kKeyLanes = 8;  // that share a value column, each with an eighth of its keys

// A thread's part of a state: four columns, and runs of four rows. Neighbouring lanes have neighbouring
// columns, so that they read and write whole sectors.
template <int kKeys, Steps kSteps>
class StatePart {
 public:
  __device__ StatePart(const RecurrentOp& op, int page, int head) {
    visit(op, max(page, 0), head, [&](float4& own, const float4* stored, bool inside) {
      own = inside && page != StateSlots::kZero ? ptx::load_with_line(stored) : float4{};
    });
  }

  __device__ void save(const RecurrentOp& op, int page, int head) {
    visit(op, page, head,
          [](const float4& own, float4* stored, bool inside) { ptx::store_streaming(stored, own, inside); });
  }

  __device__ void take_token(TokenTile<kKeys>& tile, int t, bool predicts) {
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

  // Calls body(registers, their place in the page, whether that is inside the state).
  template <class Body>
  __device__ void visit(const RecurrentOp& op, int page, int head, const Body& body) {
    // The offsets are opaque so that they are worked out here, and do not occupy registers all through the
    // loop.
    const Shape<kSteps> shape{op};
    const int first = ptx::opaque(first_row(0)),
              pitch = (shape.kAny ? ptx::opaque(op.value_width) : shape.value_width()) / 4;
    auto* state = reinterpret_cast<float4*>(op.state(page, head) + ptx::opaque(column())) + first * pitch;
    const int rows = !shape.kAny ? kKeys : column() < op.value_width ? op.key_width - first : 0;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int row = i / 4 * 4 * kKeyLanes + i % 4;
      body(rows_[i / 4][i % 4], state + static_cast<uint32_t>(row * pitch), row < rows);
    }
  }

  float4 rows_[kRuns][4];
};

struct RecurrentParams {
  RecurrentOp op;
  GateOp gate;          // with no heads for none
  int sequences_ahead;  // about half of those that the GPU runs at once, which timed best
  Widenings widenings;
  QuantizeOp rounded;
  bool leads_replays;  // it is the first of a step's
};

// One head of one sequence. Decoding is a chain of latencies, so all that the step does not write is fetched
// while the projection before this kernel still runs, and a token's inputs are then fetched together.
template <int kKeys, Steps kSteps>
class Head {
 public:
  __device__ Head(const RecurrentParams& params, TokenTile<kKeys>& tile)
      : op_(params.op),
        gate_(params.gate),
        rounded_(params.rounded),
        tile_(tile),
        sequence_(tile.sequence),
        sequences_ahead_(params.sequences_ahead),
        state_(op_, op_.sequences[blockIdx.y].state.from, head()) {
    if (thread() < sizeof(StepSequence) / sizeof(int))
      reinterpret_cast<int*>(&tile.sequence)[thread()] =
          reinterpret_cast<const int*>(op_.sequences + blockIdx.y)[thread()];
    __syncthreads();
  }

  // widener_of(is_gate) gives a Widener, or a NoWidener.
  template <class WidenerOf>
  __device__ void run(const WidenerOf& widener_of) {
    using Parts = Stager<kKeys, kSteps>;
    const Parts stager(op_, gate_, sequence_, tile_);
    const int warp = thread() / 32;
    if (thread() == kThreads - 1) prefetch_next_wave();
    const int snapshot = tokens_before_snapshot(op_, sequence_),
              tokens = kSteps == Steps::any ? op_.tokens_of(sequence_) : 1;
    // The last warps have the least to stage.
    if (const int index = kThreads / 32 - warp; kSteps == Steps::any && index < tokens) {
      if (!shape().replays()) grid_dependency_wait();
      stager.prefetch_inputs(index);
    }

    for (int first = 0, count = 0; first < tokens; first += count) {
      count = kSteps == Steps::any ? min(kTileTokens, (first < snapshot ? snapshot : tokens) - first) : 1;
#pragma unroll 1
      for (uint32_t task = warp; task / Parts::kParts < count; task += kThreads / 32) {
        const int t = kSteps == Steps::any ? static_cast<int>(task / Parts::kParts) : 0;
        stager.stage(static_cast<int>(task % Parts::kParts), t, first + t, t == count - 1, widener_of);
        if (kSteps != Steps::any) break;
      }
      __syncthreads();
      if (kSteps == Steps::any && first + count + warp < tokens) stager.prefetch_inputs(first + count + warp);
      // A warp has whole columns of the state, so the tokens need no barrier between them.
#pragma unroll 1
      for (int t = 0; t < count && 16 * warp < shape().value_width(); ++t)
        state_.take_token(tile_, t, op_.rule == RecurrentOp::Rule::delta);
      const auto save_where_due = [&] {
#pragma unroll 1
        for (int end = 0; end < 2 && !shape().verifies(sequence_); ++end) {
          if (first + count == (end ? tokens : snapshot))
            save(end ? sequence_.state.to : sequence_.state.snapshot);
        }
      };
      // The state takes 1,000 cycles to leave the SM, so a few sequences' outputs go first.
      if (kSteps != Steps::one_widened_token) save_where_due();
      __syncthreads();
      if (thread() / 16 < count && !shape().replays())
        write_output(thread() / 16, sequence_.first_token + first + thread() / 16);
      if (kSteps == Steps::one_widened_token) save_where_due();
      if (first + count < tokens) __syncthreads();
    }
  }

 private:
  __device__ static int head() { return static_cast<int>(blockIdx.x); }
  __device__ Shape<kSteps> shape() const { return {op_}; }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  // With many sequences, memory would idle while the resident blocks compute.
  __device__ void prefetch_next_wave() const {
    const int later = static_cast<int>(blockIdx.y) + sequences_ahead_;
    const int page = later < gridDim.y ? op_.sequences[later].state.from : StateSlots::kZero;
    if (page == StateSlots::kZero) return;
    ptx::bulk_prefetch_l2(op_.state(page, head()),
                          sizeof(float) * shape().key_width() * shape().value_width());
    const int inputs = Convolution::kPast * shape().channels();
    if (inputs % 8 == 0)
      ptx::bulk_prefetch_l2(Stager<kKeys, kSteps>::past_inputs(op_, page), sizeof(bf16) * inputs);
  }

  // Half a warp takes a token, with gate_head's arithmetic.
  __device__ void write_output(int t, int token) const {
    const int col = 8 * HalfWarpTeam::rank();
    float values[8];
    load_bf16x8(&tile_.outputs[t][col], values);
    if (col / 16 * 16 >= shape().value_width()) {  // no warp has written them
      for (float& value : values) value = 0;
    }
    if (gate_.heads > 0) {
      float squares = 0;
#pragma unroll
      for (const float value : values) squares = fmaf(value, value, squares);
      const float inverse_rms = gate_.inverse_rms(HalfWarpTeam::sum(squares));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = values[i] * tile_.gates[t][col + i] * (inverse_rms * tile_.gain[col + i]);
    }
    const int64_t index = (int64_t{token} * op_.heads + head()) * shape().value_width() + col;
    if (kSteps != Steps::any && rounded_.rows > 0) {
      for (float& value : values) value = nearest_bf16(value);
      return store_rounded(rounded_, index, values, HalfWarpTeam::max);
    }
    auto* y = reinterpret_cast<uint2*>(op_.y + index);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      if (col + i < shape().value_width())
        y[i / 4] = {pack_bf16(values[i], values[i + 1]), pack_bf16(values[i + 2], values[i + 3])};
    }
  }

  __device__ void save(int page) {
    state_.save(op_, page, head());
    auto* pairs = reinterpret_cast<uint32_t*>(Stager<kKeys, kSteps>::past_inputs(op_, page));
#pragma unroll 1
    for (int i = thread(); 2 * i < Convolution::kPast * shape().channels(); i += kThreads)
      pairs[i] = reinterpret_cast<const uint32_t*>(tile_.past)[i];
  }

  const RecurrentOp& op_;
  const GateOp& gate_;
  const QuantizeOp& rounded_;
  TokenTile<kKeys>& tile_;
  const StepSequence& sequence_;
  int sequences_ahead_;
  StatePart<kKeys, kSteps> state_;
};

template <int kKeys>
constexpr int kBlocksPerSm = kKeys > 128 ? 1 : 2;

template <int kKeys, Steps kSteps>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kKeys>)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  extern __shared__ __align__(16) std::byte memory[];
  // The layers' replays share no memory, so they all run at once. Only the first waits for the step's
  // verdicts, and each of the others then ends no sooner than the one before it.
  if (params.leads_replays) grid_dependency_wait();
  launch_dependents();
  auto* tile = reinterpret_cast<TokenTile<kKeys>*>(memory);
  Head<kKeys, kSteps>(params, *tile).run([&](bool is_gate) {
    if constexpr (kSteps == Steps::one_widened_token) {
      return Widener(is_gate ? params.widenings.gate : params.widenings.time_step,
                     reinterpret_cast<Widener::Memory*>(tile + 1)[is_gate]);
    } else {
      return NoWidener{};
    }
  });
  if (blockIdx.x + blockIdx.y == 0) grid_dependency_wait();
}

template <int kKeys, Steps kSteps = Steps::any>
void launch_with(const RecurrentParams& params, int sequences, Stream stream) {
  constexpr size_t kBytes =
      sizeof(TokenTile<kKeys>) + (kSteps == Steps::one_widened_token ? 2 * sizeof(Widener::Memory) : 0);
  static_assert(kBytes <= Card::kMinSharedBytes);
  launch(recurrent_kernel<kKeys, kSteps>, {dim3(params.op.heads, sequences), kThreads, kBytes}, stream,
         params);
}

bool only_decodes(const RecurrentOp& op, int sequences) {
  return sequences <= op.decoding && op.verifying == 0 && has_usual_shape(op);
}

void launch_heads(RecurrentParams params, int sequences, Stream stream) {
  if (sequences == 0) return;
  params.sequences_ahead = max(multiprocessor_count() / params.op.heads, 1);
  if (params.op.key_width > 128) return launch_with<kMaxKeyWidth>(params, sequences, stream);
  if (params.widenings.time_step.weights)
    return launch_with<128, Steps::one_widened_token>(params, sequences, stream);
  (only_decodes(params.op, sequences) ? launch_with<128, Steps::one_token>
                                      : launch_with<128>)(params, sequences, stream);
}

}  // namespace

bool can_gate(const RecurrentOp& op, const GateOp& gate) {
  return gate.norm == GateOp::Norm::before && !gate.one_for_each_head && gate.y == op.y &&
         gate.tokens == op.tokens && gate.heads == op.heads && gate.width == op.value_width;
}

// Each sequence reads the weights anew, so it pays while every head of every sequence has an SM.
Widening Widening::of(const LinearOp& product, const HeadColumns& columns, const RecurrentOp& op) {
  const Weights& weights = product.weights;
  const bool suits_step =
      op.tokens == op.sequence_count && op.tokens * op.heads <= multiprocessor_count() && has_usual_shape(op);
  const bool is_plain = weights.format == Format::bf16 && weights.experts * weights.parts == 1 &&
                        !weights.bias && product.scale == 1 &&
                        product.activation.kind == Activation::Kind::identity && !product.x_rows &&
                        product.y_dtype == DType::bf16;
  const bool makes_columns = weights.cols == kWidenedWidth && weights.rows == op.heads * kWidenedWidth &&
                             product.tokens == op.tokens && product.y == columns.data &&
                             product.y_stride == columns.stride && columns.head_step == kWidenedWidth &&
                             columns.run >= op.heads;
  if (!suits_step || !is_plain || !makes_columns) return {};
  return {reinterpret_cast<const bf16*>(weights.codes), product.x, product.x_stride};
}

void recur(const RecurrentOp& op, int sequences, const GateOp* gate, Stream stream,
           const Widenings& widenings, const QuantizeOp& rounded) {
  launch_heads({.op = op, .gate = gate ? *gate : GateOp{}, .widenings = widenings, .rounded = rounded},
               sequences, stream);
}

bool can_round(const RecurrentOp& op) { return only_decodes(op, op.sequence_count); }

void replay(const RecurrentOp& op, bool is_first, Stream stream) {
  launch_heads({.op = op, .leads_replays = is_first}, op.sequence_count, stream);
}

}  // namespace expertly::gpu
