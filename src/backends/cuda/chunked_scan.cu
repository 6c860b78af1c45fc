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

constexpr int kProducers = 8 * kTokens;  // eight threads copy a row
constexpr int kStages = 5;               // a chunk takes a third of a read's latency, or less
constexpr int kMaxCols = 64;             // of a state, in one thread block

template <bool kChannelDecay, int kStateCols>
struct Stage {
  static constexpr bool kByChannel = kChannelDecay;
  static constexpr int kCols = kStateCols;
  static constexpr int kConsumers = 32 * kCols / 16;
  static constexpr int kThreads = kConsumers + kProducers;

  Rows<kKeys> queries, keys[kByChannel ? 2 : 1];
  Rows<kCols> values;
  Rows<kTokens> t, p;
  alignas(16) float decays[kKeys];

  __device__ const Rows<kKeys>& late_keys() const { return keys[kByChannel ? 1 : 0]; }
};

struct Operand {
  uint32_t words[4];

  Operand() = default;
  __device__ explicit Operand(const Sums& sums)
      : words{pack_bf16(sums.at[0][0], sums.at[0][1]), pack_bf16(sums.at[0][2], sums.at[0][3]),
              pack_bf16(sums.at[1][0], sums.at[1][1]), pack_bf16(sums.at[1][2], sums.at[1][3])} {}
};

// Multiplies each column by its factor, and by `scale`.
__device__ void scale_columns(Sums& sums, const float* factors, float scale = 1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 pair = *reinterpret_cast<const float2*>(factors + Sums::col(half, 0));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[half][i] *= (i % 2 == 0 ? pair.x : pair.y) * scale;
  }
}

// A thread block's work: some columns of one head of one sequence.
struct Work {
  const Params& params;
  const RecurrentOp& op;
  int head, first_col;
  const StepSequence& sequence;
  int lead;  // rows of the first chunk that come before the step
  int chunks;

  __device__ Work(const Params& all, int cols)
      : params(all),
        op(all.op),
        head(static_cast<int>(blockIdx.x) / (op.value_width / cols)),
        first_col(static_cast<int>(blockIdx.x) % (op.value_width / cols) * cols),
        sequence(op.sequences[op.decoding + blockIdx.y]),
        lead(sequence.begin % kTokens),
        chunks(ceil_div(lead + sequence.tokens, kTokens)) {}
};

enum class NamedBarrier : uint8_t { chunk = 1 };

__device__ int next_stage(int stage) { return stage + 1 < kStages ? stage + 1 : 0; }

// One barrier for each chunk says that it has arrived, and that the consumers have finished with the one
// before.
template <class Stage>
__device__ void sync_chunk() {
  ptx::named_barrier_sync<Stage::kThreads>(NamedBarrier::chunk);
}

// A consumer's instructions are the kernel's serial chain, so all that touches global memory is done here:
// inputs come into the ring, outputs leave it, and the convolutions' inputs are saved.
template <class Stage>
class Producer {
 public:
  __device__ Producer(const Work& work, Stage* stages)
      : work_(work),
        stages_(stages),
        tokens_(work.sequence.tokens),
        queries_(work.params.query(work.sequence.first_token, work.head) + col()),
        late_keys_(work.params.late_key(work.sequence.first_token, work.head) + col()),
        values_(work.params.value(work.sequence.first_token, work.head) + work.first_col + col()),
        outputs_(work.op.y +
                 (int64_t{work.sequence.first_token} * work.op.heads + work.head) * work.op.value_width +
                 work.first_col + col()),
        record_(work.params.records +
                size_t{1} * Span<kTokens>::first_of(work.op, work.op.decoding + blockIdx.y) * work.op.heads +
                work.head) {}

  __device__ void run() {
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk, stages_[chunk]);
#pragma unroll 1
    for (int chunk = 0, free = kStages - 1; chunk <= work_.chunks; ++chunk, free = next_stage(free)) {
      ptx::cp_async_wait<kStages - 2>();
      sync_chunk<Stage>();
      store(chunk - 1, stages_[free]);
      fetch(chunk + kStages - 1, stages_[free]);
    }
    if (work_.first_col > 0) return;
    if (const int snapshot = tokens_before_snapshot(work_.sequence))
      save_inputs(work_.sequence.state.snapshot, snapshot);
    save_inputs(work_.sequence.state.to, tokens_);
  }

 private:
  __device__ static unsigned thread() { return threadIdx.x - Stage::kConsumers; }
  __device__ static unsigned row() { return thread() / 8; }
  __device__ static unsigned col() { return thread() % 8 * 8; }

  // Of this thread's row among the sequence's tokens. Rows before the first wrap around, past the last.
  __device__ unsigned index_in(int chunk) const { return chunk * kTokens - work_.lead + row(); }

  // Rows with no token are zeros.
  __device__ void fetch(int chunk, Stage& stage) {
    const auto copy = [](const void* to, const void* from, bool valid = true) {
      ptx::cp_async16(ptx::shared_address(to), from, valid);
    };
    if (chunk < work_.chunks) {
      const bool valid = index_in(chunk) < tokens_;
      const uint64_t index = valid ? index_in(chunk) : 0;
      const uint64_t offset = index * static_cast<unsigned>(work_.params.width);
      const bf16* keys = queries_ + offset + work_.op.key_heads * kKeys;
#pragma unroll
      for (int half = 0; half < kKeys; half += 64) {
        copy(&stage.queries.at[row()][col()] + half, queries_ + offset + half, valid);
        copy(&stage.keys[0].at[row()][col()] + half, keys + half, valid);
        if constexpr (Stage::kByChannel)
          copy(&stage.keys[1].at[row()][col()] + half, late_keys_ + index * work_.op.heads * kKeys + half,
               valid);
      }
      if (col() < Stage::kCols) copy(&stage.values.at[row()][col()], values_ + offset, valid);
      if (thread() < (sizeof(Record) - sizeof(float) * (Stage::kByChannel ? 0 : kKeys - 2 * kTokens)) / 16)
        copy(place_of_piece(stage), reinterpret_cast<const uint4*>(record_) + thread());
      record_ += work_.op.heads;
    }
    ptx::cp_async_commit();
  }

  // Where this thread's 16 bytes of a Record go: T and P have 32 such pieces each, and the decays follow.
  __device__ static const void* place_of_piece(const Stage& stage) {
    if (thread() >= 64) return &stage.decays[4 * (thread() - 64)];
    return &(thread() < 32 ? stage.t : stage.p).at[thread() % 32 / 2][thread() % 2 * 8];
  }

  // A thread reads just the bytes that it fetches next.
  __device__ void store(int chunk, const Stage& stage) const {
    if (col() >= Stage::kCols) return;
    const uint64_t index = index_in(chunk);
    ptx::store16(outputs_ + index * static_cast<unsigned>(work_.op.heads * work_.op.value_width),
                 *reinterpret_cast<const uint4*>(&stage.values.at[row()][col()]), index < tokens_);
  }

  // A thread reads a channel's old inputs before it writes the new ones, and no other touches that channel.
  __device__ void save_inputs(int page, int tokens) const {
#pragma unroll 1
    for (auto channel = static_cast<int>(thread()); channel < work_.op.channels(); channel += kProducers) {
      Convolution convolution(work_.op, work_.sequence, work_.head, channel);
      convolution.skip_to(tokens);
      convolution.save(work_.op, page, work_.head, channel);
    }
  }

  const Work& work_;
  Stage* stages_;
  int tokens_;
  const bf16 *queries_, *late_keys_, *values_;  // this thread's columns of the sequence's first token
  bf16* outputs_;
  const Record* record_;  // the next to fetch
};

template <class Stage>
class Consumer {
 public:
  __device__ Consumer(const Work& work, Stage* stages) : work_(work), stages_(stages) {}

  __device__ void run() {
    const StateSlots& slots = work_.sequence.state;
    if (slots.from != StateSlots::kZero)
      visit_state(slots.from, [](float& own, float& stored) { own = stored; });
    const int snapshot = tokens_before_snapshot(work_.sequence);
    const float skip = work_.op.skip ? work_.op.skip[work_.head] : 0;
#pragma unroll 1
    for (int part = snapshot > 0 ? 0 : 1, chunk = 0, stage = 0; part < 2; ++part) {
      const int end = part == 0 ? (work_.lead + snapshot) / kTokens : work_.chunks;
#pragma unroll 1
      for (; chunk < end; ++chunk, stage = next_stage(stage)) {
        sync_chunk<Stage>();
        take_chunk(stages_[stage], skip);
      }
      if (part == 1) sync_chunk<Stage>();  // for the last outputs
      visit_state(part == 0 ? slots.snapshot : slots.to,
                  [&](float& own, float& stored) { stored = own * scale_; });
    }
  }

 private:
  __device__ static int warp_col() { return static_cast<int>(threadIdx.x / 32 * 16); }

  template <class Body>
  __device__ void visit_state(int page, const Body& body) {
    const int width =
        ptx::opaque(work_.op.value_width);  // or the offsets would occupy registers all through the loop
    float* stored = work_.op.state(page, work_.head) + work_.first_col + warp_col();
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block)
      state_[block].for_each(
          [&](float& own, int col, int key) { body(own, stored[(16 * block + key) * width + col]); });
  }

  // A decay by head goes into scale_, and reaches the registers only before they could overflow. Returns what
  // the state was multiplied by at the chunk's start.
  __device__ float decay_state(const Stage& stage) {
    const float before = scale_;
    if constexpr (Stage::kByChannel) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) scale_columns(state_[i], stage.decays + 16 * i);
    } else if (scale_ *= stage.decays[kTokens - 1]; scale_ < 0x1p-60F) {
#pragma unroll
      for (Sums& block : state_) block.for_each([&](float& own, int /*col*/, int /*key*/) { own *= scale_; });
      scale_ = 1;
    }
    return before;
  }

  // Every product here is the transpose of its formula: rows are the state's columns, and columns are tokens.
  // The next chunk waits for the predictions, the updates and the new state, so the outputs only fill the
  // gaps.
  __device__ void take_chunk(Stage& stage, float skip) {
    uint32_t block[4], t[4], p[4], value_words[4];
    Operand before[kKeys / 16];
    Sums predictions[2];  // two chains halve the wait
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      before[i] = Operand(state_[i]);
      stage.keys[0].load(block, 16 * i);
      predictions[i % 2].add_product(before[i].words, block);
    }
    stage.values.load_transposed(value_words, warp_col());
    stage.t.load(t, 0);
    stage.p.load(p, 0);
    const float scale = decay_state(stage);

    Sums outputs[2];
    const auto read_state = [&](int first, int end) {
#pragma unroll
      for (int i = first; i < end; ++i) {
        stage.queries.load(block, 16 * i);
        outputs[i % 2].add_product(before[i].words, block);
      }
    };
    const auto value = [&](int i) {
      return __uint_as_float(i % 2 == 0 ? value_words[i / 2] << 16 : value_words[i / 2] & 0xFFFF0000);
    };
    read_state(0, kKeys / 32);
    Sums errors = predictions[0] + predictions[1], updates;
    if constexpr (!Stage::kByChannel) scale_columns(errors, stage.decays, scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& error = errors.at[i / 4][i % 4];
      error = predicts_ ? value(i) - error : value(i);
    }
    updates.add_product(Operand(errors).words, t);
    read_state(kKeys / 32, kKeys / 16);

    const Operand early(updates);
    if constexpr (!Stage::kByChannel) scale_columns(updates, stage.decays + kTokens, __fdividef(1, scale_));
    const Operand late(updates);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      stage.late_keys().load_columns(block, 16 * i);
      state_[i].add_product(late.words, block);
    }

    Sums output = outputs[0] + outputs[1];
    if constexpr (!Stage::kByChannel) scale_columns(output, stage.decays, scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) output.at[i / 4][i % 4] += skip * value(i);
    output.add_product(early.words, p);
    stage.values.store_transposed(Operand(output).words, warp_col());  // in place of the warp's own values
  }

  const Work& work_;
  Stage* stages_;
  bool predicts_ = work_.op.rule == RecurrentOp::Rule::delta;
  Sums state_[kKeys / 16];
  float scale_ = 1;  // the state is this times state_
};

template <class Stage>
__global__ void __launch_bounds__(Stage::kThreads, 1) scan_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  const Work work(params, Stage::kCols);
  launch_dependents_and_wait();
  if (threadIdx.x < Stage::kConsumers) return Consumer<Stage>(work, stages).run();
  Producer<Stage>(work, stages).run();
}

template <class Stage>
void launch_scan(const Params& params, Stream stream) {
  constexpr size_t kBytes = kStages * sizeof(Stage);
  static_assert(kBytes <= Card::kMinSharedBytes);
  const RecurrentOp& op = params.op;
  const dim3 blocks(op.heads * op.value_width / Stage::kCols, op.sequence_count - op.decoding);
  launch(scan_kernel<Stage>, {blocks, Stage::kThreads, kBytes}, stream, params);
}

// Every warp reads all of a chunk's keys from shared memory, so fewer warps on an SM are quicker, while there
// are SMs to spare. The arithmetic is the same.
template <bool kByChannel>
void scan(const Params& params, Stream stream) {
  const RecurrentOp& op = params.op;
  const int columns = (op.sequence_count - op.decoding) * op.heads * op.value_width;
  const bool narrow = columns <= multiprocessor_count() * kMaxCols / 2;
  (narrow ? launch_scan<Stage<kByChannel, kMaxCols / 2>> : launch_scan<Stage<kByChannel, kMaxCols>>)(params,
                                                                                                     stream);
}

}  // namespace
}  // namespace chunked

bool has_chunked_kernel(const RecurrentOp& op) {
  const auto aligned = [](const HeadColumns& x) {
    return reinterpret_cast<uintptr_t>(x.data) % 8 == 0 && (x.stride | x.head_step | x.run_step) % 4 == 0;
  };
  return op.key_width == chunked::kKeys && op.value_width % chunked::kMaxCols == 0 && aligned(op.query.x) &&
         aligned(op.key.x) && aligned(op.value.x) &&
         (!op.decays_by_channel || (op.key_heads == op.heads && aligned(op.time_step)));
}

size_t chunked_scratch_bytes(const RecurrentOp& op) {
  RecurrentOp all_prefill = op;
  all_prefill.decoding = all_prefill.verifying = 0;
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
