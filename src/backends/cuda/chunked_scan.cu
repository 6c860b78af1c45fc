// The serial part of the chunked recurrence. A state's columns are independent, so each warp keeps 16 of
// them, transposed, as mma accumulators. Those are also the A operand of the next product, so the state never
// leaves its registers.
#include "backends/cuda/bf16.cuh"
#include "backends/cuda/chunked.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace chunked {
namespace {

constexpr int kThreads = 32 * kScanCols / 16;
constexpr int kStages = 5;  // a chunk takes a third of a read's latency, or less

template <bool kByChannel>
struct Stage {
  Rows<kKeys> queries, keys[kByChannel ? 2 : 1];
  Rows<kScanCols> values;
  Rows<kTokens> t, p;
  alignas(16) float decays[kKeys];

  __device__ const Rows<kKeys>& late_keys() const { return keys[kByChannel ? 1 : 0]; }
};

struct Operand {
  uint32_t words[4];

  __device__ explicit Operand(const Sums& sums)
      : words{pack_bf16(sums.at[0][0], sums.at[0][1]), pack_bf16(sums.at[0][2], sums.at[0][3]),
              pack_bf16(sums.at[1][0], sums.at[1][1]), pack_bf16(sums.at[1][2], sums.at[1][3])} {}
};

// Multiplies each column by its factor.
__device__ void scale_columns(Sums& sums, const float* factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 pair = *reinterpret_cast<const float2*>(factors + Sums::col(half, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[half][i] *= i % 2 == 0 ? pair.x : pair.y;
  }
}

template <bool kByChannel>
class Scan {
 public:
  __device__ Scan(const Params& params, Stage<kByChannel>* stages)
      : params_(params),
        op_(params.op),
        stages_(stages),
        head_(static_cast<int>(blockIdx.x) / (op_.value_width / kScanCols)),
        first_col_(static_cast<int>(blockIdx.x) % (op_.value_width / kScanCols) * kScanCols),
        sequence_(op_.sequences[op_.decoding + blockIdx.y]),
        lead_(sequence_.begin % kTokens),
        chunks_(ceil_div(lead_ + sequence_.tokens, kTokens)),
        records_(params.records +
                 size_t{1} * Span<kTokens>::first_of(op_, op_.decoding + blockIdx.y) * op_.heads + head_),
        queries_(params.query(sequence_.first_token, head_)),
        values_(params.value(sequence_.first_token, head_) + first_col_) {}

  __device__ void run() {
    if (sequence_.state.from != StateSlots::kZero)
      visit_state(sequence_.state.from, [](float& own, float& stored) { own = stored; });
    const int snapshot = tokens_before_snapshot(sequence_);
    const float skip = op_.skip ? op_.skip[head_] : 0;
    launch_dependents_and_wait();

    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk, stages_[chunk]);
#pragma unroll 1
    for (int chunk = 0, stage = 0; chunk < chunks_; ++chunk, stage = stage + 1 < kStages ? stage + 1 : 0) {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();  // this chunk has arrived, and every warp has finished with the one before
      fetch(chunk + kStages - 1, stages_[stage > 0 ? stage - 1 : kStages - 1]);
      take_chunk(stages_[stage], chunk, skip);
      if (snapshot > 0 && (chunk + 1) * kTokens - lead_ == snapshot) save(sequence_.state.snapshot, snapshot);
    }
    save(sequence_.state.to, sequence_.tokens);
  }

 private:
  __device__ static int warp_col() { return static_cast<int>(threadIdx.x / 32 * 16); }

  template <class Body>
  __device__ void visit_state(int page, const Body& body) {
    float* stored = op_.state(page, head_) + first_col_ + warp_col();
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block)
      state_[block].for_each([&](float& own, int col, int key) {
        body(own, stored[(16 * block + key) * op_.value_width + col]);
      });
  }

  // A thread reads a channel's old inputs before it writes the new ones, and no other touches that channel.
  __device__ void save(int page, int tokens) {
    visit_state(page, [](float& own, float& stored) { stored = own; });
#pragma unroll 1
    for (int channel = static_cast<int>(threadIdx.x); channel < op_.channels() && first_col_ == 0;
         channel += kThreads) {
      Convolution convolution(op_, sequence_, head_, channel);
      convolution.skip_to(tokens);
      convolution.save(op_, page, head_, channel);
    }
  }

  // Rows with no token are zeros.
  __device__ void fetch(int chunk, Stage<kByChannel>& stage) const {
    if (chunk < chunks_) {
      const auto thread = static_cast<int>(threadIdx.x);
      const auto copy = [](const void* to, const void* from, bool valid) {
        ptx::cp_async16(ptx::shared_address(to), from, valid);
      };
      const int row = thread / 8, col = thread % 8 * 8;
      const int index = chunk * kTokens - lead_ + row;
      const bool valid = index >= 0 && index < sequence_.tokens;
      const int64_t offset = (valid ? int64_t{index} * params_.width : 0) + col;
#pragma unroll
      for (int half = 0; half < kKeys; half += 64) {
        copy(&stage.queries.at[row][col + half], queries_ + offset + half, valid);
        copy(&stage.keys[0].at[row][col + half], queries_ + offset + op_.key_heads * kKeys + half, valid);
        if constexpr (kByChannel)
          copy(&stage.keys[1].at[row][col + half],
               params_.late_key(sequence_.first_token + (valid ? index : 0), head_) + col + half, valid);
      }
      copy(&stage.values.at[row][col], values_ + offset, valid);

      // A warp each for T, P and the decays.
      const int lane = thread % 32;
      const void* to =
          thread < 64
              ? static_cast<const void*>(&(thread < 32 ? stage.t : stage.p).at[lane / 2][lane % 2 * 8])
              : &stage.decays[4 * lane];
      if (thread < 64 + (kByChannel ? kKeys : 2 * kTokens) / 4)
        copy(to, reinterpret_cast<const uint4*>(records_ + size_t{1} * chunk * op_.heads) + thread, true);
    }
    ptx::cp_async_commit();
  }

  // Every product here is the transpose of its formula: rows are the state's columns, and columns are tokens.
  __device__ void take_chunk(Stage<kByChannel>& stage, int chunk, float skip) {
    uint32_t block[4];
    Sums predictions[2], outputs;  // two chains halve the wait for the prediction
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const Operand state(state_[i]);
      stage.keys[0].load(block, 16 * i);
      predictions[i % 2].add_product(state.words, block);
      stage.queries.load(block, 16 * i);
      outputs.add_product(state.words, block);
    }

    Sums values, errors, updates;
    stage.values.load_transposed(block, warp_col());
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values.at[i / 4][i % 4] = __uint_as_float(i % 2 == 0 ? block[i / 2] << 16 : block[i / 2] & 0xFFFF0000);
      errors.at[i / 4][i % 4] = predictions[0].at[i / 4][i % 4] + predictions[1].at[i / 4][i % 4];
    }
    if constexpr (!kByChannel) {
      scale_columns(errors, stage.decays);
      scale_columns(outputs, stage.decays);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = values.at[i / 4][i % 4];
      errors.at[i / 4][i % 4] =
          op_.rule == RecurrentOp::Rule::delta ? value - errors.at[i / 4][i % 4] : value;
      outputs.at[i / 4][i % 4] += skip * value;
    }
    stage.t.load(block, 0);
    updates.add_product(Operand(errors).words, block);
    stage.p.load(block, 0);
    outputs.add_product(Operand(updates).words, block);

    if constexpr (!kByChannel) scale_columns(updates, stage.decays + kTokens);
    const Operand late(updates);
    const float decay = stage.decays[kTokens - 1];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      if constexpr (kByChannel) {
        scale_columns(state_[i], stage.decays + 16 * i);
      } else {
        state_[i].for_each([&](float& own, int /*col*/, int /*key*/) { own *= decay; });
      }
      stage.late_keys().load_transposed(block, 16 * i);
      state_[i].add_product(late.words, {block[0], block[2], block[1], block[3]});
    }

    // The outputs replace the warp's own values in shared memory, which transposes them back.
    outputs.for_each(
        [&](float output, int col, int row) { stage.values.at[row][warp_col() + col] = bf16(output); });
    __syncwarp();
    const auto row = static_cast<int>(threadIdx.x % 32 / 2),
               col = warp_col() + static_cast<int>(threadIdx.x % 2 * 8);
    const int index = chunk * kTokens - lead_ + row;
    ptx::store16(op_.y + (int64_t{sequence_.first_token + index} * op_.heads + head_) * op_.value_width +
                     first_col_ + col,
                 *reinterpret_cast<const uint4*>(&stage.values.at[row][col]),
                 index >= 0 && index < sequence_.tokens);
  }

  const Params& params_;
  const RecurrentOp& op_;
  Stage<kByChannel>* stages_;
  int head_, first_col_;
  StepSequence sequence_;
  int lead_;  // rows of the first chunk that come before the step
  int chunks_;
  const Record* records_;
  const bf16* queries_;
  const bf16* values_;
  Sums state_[kKeys / 16];
};

template <bool kByChannel>
__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte memory[];
  Scan<kByChannel>(params, reinterpret_cast<Stage<kByChannel>*>(memory)).run();
}

template <bool kByChannel>
void scan(const Params& params, Stream stream) {
  constexpr size_t kBytes = kStages * sizeof(Stage<kByChannel>);
  static_assert(kBytes <= Card::kMinSharedBytes);
  const RecurrentOp& op = params.op;
  const dim3 blocks(op.heads * op.value_width / kScanCols, op.sequence_count - op.decoding);
  launch(scan_kernel<kByChannel>, {blocks, kThreads, kBytes}, stream, params);
}

}  // namespace
}  // namespace chunked

bool has_chunked_kernel(const RecurrentOp& op) {
  const auto aligned = [](const HeadColumns& x) {
    return reinterpret_cast<uintptr_t>(x.data) % 8 == 0 && (x.stride | x.head_step | x.run_step) % 4 == 0;
  };
  return op.key_width == chunked::kKeys && op.value_width % chunked::kScanCols == 0 && aligned(op.query.x) &&
         aligned(op.key.x) && aligned(op.value.x) &&
         (!op.decays_by_channel || (op.key_heads == op.heads && aligned(op.time_step)));
}

size_t chunked_scratch_bytes(const RecurrentOp& op) {
  RecurrentOp all_prefill = op;
  all_prefill.decoding = 0;
  return has_chunked_kernel(op) ? carved_size<chunked::Params>(all_prefill) : 0;
}

void recur_by_chunks(const RecurrentOp& op, std::byte* memory, Stream stream) {
  Carver scratch(memory);
  const chunked::Params params(scratch, op);
  chunked::convolve(params, stream);
  chunked::prepare(params, stream);
  (op.decays_by_channel ? chunked::scan<true> : chunked::scan<false>)(params, stream);
}

}  // namespace expertly::gpu
