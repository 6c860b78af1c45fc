// Picks the attention kernel's shape, and splits the keys (split-KV) when decoding would leave the GPU idle.
//
// The thresholds here and in attention_plan.h rest on the reasons beside them, not on a recorded sweep.
// `expertly bench attention` times a change to them.
#include <algorithm>
#include <bit>

#include "backends/cuda/attention.cuh"
#include "backends/cuda/kernels.h"

namespace expertly::gpu {
namespace {

constexpr int kMaxMultiprocessors = 132;  // an H100's or H200's; the scratch is sized for no more

struct SplitBuffers {
  SoftmaxState* states;
  float* values;

  SplitBuffers(Carver& scratch, size_t rows, int width)
      : states(scratch.take<SoftmaxState>(rows)), values(scratch.take<float>(rows * width)) {}
};

template <AttentionForm kForm, bool kFp8, class Body>
auto with_widths(const AttentionOp& op, const Body& body) {
  const int width = max(op.key_width, op.value_width);
  if constexpr (kForm != AttentionForm::clustered) {
    if (op.value_column == 0 && width > 576) return body(AttentionShape<640, 512, true, kForm, kFp8>{});
    if (op.value_column == 0) return body(AttentionShape<576, 512, true, kForm, kFp8>{});
    if (width > 128) return body(AttentionShape<256, 256, false, kForm, kFp8>{});
  }
  if (width > 64) return body(AttentionShape<128, 128, false, kForm, kFp8>{});
  return body(AttentionShape<64, 64, false, kForm, kFp8>{});
}

template <AttentionForm kForm, class Body>
auto with_shape(const AttentionOp& op, const Body& body) {
  return op.cache.is_fp8() ? with_widths<kForm, true>(op, body) : with_widths<kForm, false>(op, body);
}

template <class Shape>
void launch_blocks(const AttentionParams& params, dim3 blocks, Stream stream, unsigned cluster = 1) {
  // The resident blocks need nearly all of an SM's shared memory.
  EX_CUDA(cudaFuncSetAttribute(attention_kernel<Shape>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  constexpr size_t kCompactBytes = sizeof(typename Shape::Compact::Shared);
  static_assert(Shape::kClustered || kCompactBytes <= Card::kMinSharedBytes);
  const size_t bytes = Card::current().runs_hopper_code() ? sizeof(typename Shape::Shared) : kCompactBytes;
  launch(attention_kernel<Shape>, {blocks, Shape::kThreads, bytes, cluster}, stream, params);
}

int decoding_tiles(const AttentionOp& op, int rows) {
  return op.batch.decoding * op.cache.heads * ceil_div(op.group(), rows);
}

// The size of each tile's cluster, or 0 if another form suits the batch better. A cluster merges its splits
// in shared memory, which saves the second kernel. But every tile gets the same number, and they merge in
// another order than prefill's.
int cluster_blocks(const AttentionOp& op) {
  if (op.value_column == 0 || max(op.key_width, op.value_width) > 128) return 0;
  if (op.batch_invariant || op.batch.skewed || !Card::current().runs_hopper_code()) return 0;
  // Aim at 1.5 thread blocks on an SM, of the 2 that fit; or in FP8 at 2.5 of 3.
  const int affordable = (op.cache.is_fp8() ? 5 : 3) * multiprocessor_count() / (2 * decoding_tiles(op, 8));
  if (op.group() > 8 && affordable < 2) return 0;  // two tiles of 8 rows would each read every key
  if (op.window > 0 && affordable == 0) return 0;  // a warp is enough for so few keys
  // The largest clusters would leave over half of the affordable blocks unused, while there are keys for all.
  if (op.batch.has_long_context && op.window == 0 && affordable > 2 * Cluster::kMaxBlocks) return 0;
  // Beside the projection before it, a card has room for only about 14 of the largest clusters.
  const bool crowds = !op.batch.has_long_context && decoding_tiles(op, 8) > 14;
  const int useful = min(op.window > 0 ? ceil_div(op.window, 64) : Cluster::kMaxBlocks,
                         Cluster::kMaxBlocks / (crowds ? 2 : 1));
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(affordable, 1, useful)));
}

template <class Shape>
int resident_blocks() {
  return min(multiprocessor_count(), kMaxMultiprocessors) * Shape::kBlocksPerSm;
}

// Whether the keys should leave L2 first, as they may if only one tile reads them. On an H200 that saves 2%
// of a step of 32 sequences, and costs 1% with several waves of thread blocks.
template <class Shape>
bool streams(const AttentionOp& op) {
  return op.group() <= Shape::kRows && decoding_tiles(op, Shape::kRows) <= resident_blocks<Shape>();
}

void decode_in_clusters(AttentionParams params, int blocks, Stream stream) {
  with_shape<AttentionForm::clustered>(params.op, [&]<class Shape>(Shape) {
    params.streams = streams<Shape>(params.op);
    params.results.splits = KvSplits::exactly(blocks * Shape::kRings, true);
    launch_blocks<Shape>(params, dim3(decoding_tiles(params.op, Shape::kRows) * blocks), stream, blocks);
  });
}

template <class Shape>
KvSplits decoding_splits(const AttentionOp& op) {
  return KvSplits::for_decoding(op, decoding_tiles(op, Shape::kRows), resident_blocks<Shape>(),
                                Shape::kInvariantSplits);
}

// Whether the splits take more than two waves of thread blocks. Each block would repeat a fused RoPE, which
// is then better done once, by its own kernel.
bool has_many_splits(const AttentionOp& op) {
  return with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const KvSplits splits = decoding_splits<Shape>(op);
    return splits.apart &&
           splits.min_splits * decoding_tiles(op, Shape::kRows) > 2 * resident_blocks<Shape>();
  });
}

// Launches decode attention. If the result's splits are `apart`, the caller must still merge them.
SplitResults decode(AttentionParams params, Context context) {
  const AttentionOp& op = params.op;
  if (const int blocks = cluster_blocks(op)) {
    decode_in_clusters(params, blocks, context.stream);
    return {};
  }
  with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const int tiles = decoding_tiles(op, Shape::kRows);
    const KvSplits splits = decoding_splits<Shape>(op);
    Carver scratch(context.scratch);
    const SplitBuffers buffers(scratch, size_t{1} * splits.max_splits * op.batch.decoding * op.heads,
                               Shape::kValueWidth);
    params.streams = streams<Shape>(op);
    params.results = {splits, Shape::kKvTileKeys, Shape::kValueWidth, buffers.states, buffers.values};
    if (splits.apart) return launch_blocks<Shape>(params, dim3(tiles, splits.max_splits), context.stream);
    launch_blocks<typename Shape::template As<AttentionForm::in_turn>>(params, dim3(tiles), context.stream);
  });
  return params.results;
}

}  // namespace

size_t attention_scratch_bytes(const AttentionOp& op) {
  return with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const size_t blocks =
        KvSplits::max_blocks(kMaxMultiprocessors * Shape::kBlocksPerSm, Shape::kInvariantSplits);
    const size_t rows =
        min(blocks * min(op.group(), Shape::kRows), size_t{KvSplits::kMax} * op.batch.tokens * op.heads);
    return carved_size<SplitBuffers>(rows, Shape::kValueWidth);
  });
}

void attend_decoding(const AttentionOp& op, Context context) {
  if (op.batch.decoding == 0) return;
  const SplitResults results = decode({op}, context);
  if (results.splits.apart) merge_splits(op, results, context.stream);
}

void attend_prompts(const AttentionOp& op, Stream stream) {
  if (op.batch.decodes()) return;
  with_shape<AttentionForm::prefill>(op, [&]<class Shape>(Shape) {
    const dim3 blocks(QueryTile::prefill_tiles(op.batch, op.group(), Shape::kRows) * op.cache.heads);
    launch_blocks<Shape>({op, {KvSplits::exactly(op.batch_invariant ? Shape::kInvariantSplits : 1)}}, blocks,
                         stream);
  });
}

bool fuses(const RopeAttentionOp& op) {
  const RopeOp& rope = op.rope;
  const AttentionOp& attention = op.attention;
  const bool fills_entry =
      rope.key.width + rope.value.width == attention.cache.width &&
      max(attention.key_width, attention.value_column + attention.value_width) == attention.cache.width;
  return attention.batch.decodes() && rotates_in_runs(rope) && fills_entry &&
         rope.query.column + rope.query.width == attention.key_width && !has_many_splits(attention);
}

FusedAfter rotate_and_attend(const RopeAttentionOp& op, const QuantizeOp& rounded, Context context) {
  const AttentionOp& attention = op.attention;
  const bool rounds_in_cluster =
      !op.gate && attention.value_width == kScaleBlock && cluster_blocks(attention) > 0;
  const SplitResults results = decode({.op = attention,
                                       .rotates = true,
                                       .rope = op.rope,
                                       .rounded = rounds_in_cluster ? rounded : QuantizeOp{}},
                                      context);
  if (!results.splits.apart) return {.rounded = rounds_in_cluster && rounded.rows > 0};
  if (op.projection && merge_can_project(attention, *op.projection)) {
    merge_and_project(attention, results, *op.projection, context.stream);
    return {.projection_or_gate = true};
  }
  const bool rounds = rounded.rows > 0 && attention.value_width % kScaleBlock == 0;
  merge_splits(attention, results, context.stream, op.gate.value_or(GateOp{}),
               rounds ? rounded : QuantizeOp{});
  return {.projection_or_gate = op.gate.has_value(), .rounded = rounds};
}

}  // namespace expertly::gpu
