// Picks the attention kernel's shape, and splits the keys when decoding would leave the GPU idle.
#include <algorithm>
#include <bit>

#include "backends/cuda/attention.cuh"
#include "backends/cuda/kernels.h"

namespace expertly::gpu {
namespace {

constexpr int kMaxMultiprocessors = 132;  // that the scratch allows for

struct StrandBuffers {
  Mass* masses;
  float* values;

  StrandBuffers(Carver& scratch, size_t rows, int width)
      : masses(scratch.take<Mass>(rows)), values(scratch.take<float>(rows * width)) {}
};

template <AttentionForm kForm, class Body>
auto with_shape(const AttentionOp& op, const Body& body) {
  const int width = max(op.key_width, op.value_width);
  if constexpr (kForm != AttentionForm::clustered) {
    if (op.value_column == 0) return body(AttentionShape<576, 512, true, kForm>{});
    if (width > 128) return body(AttentionShape<256, 256, false, kForm>{});
  }
  if (width > 64) return body(AttentionShape<128, 128, false, kForm>{});
  return body(AttentionShape<64, 64, false, kForm>{});
}

template <class Shape>
void launch_blocks(const AttentionParams& params, dim3 blocks, Stream stream, unsigned cluster = 1) {
  // The residents need nearly all of an SM's shared memory.
  EX_CUDA(cudaFuncSetAttribute(attention_kernel<Shape>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  constexpr size_t kCompactBytes = sizeof(typename Shape::Compact::Shared);
  static_assert(Shape::kClustered || kCompactBytes <= Card::kLeastSharedBytes);
  const size_t bytes = Card::current().runs_hopper_code() ? sizeof(typename Shape::Shared) : kCompactBytes;
  launch(attention_kernel<Shape>, {blocks, Shape::kThreads, bytes, cluster}, stream, params);
}

int decoding_tiles(const AttentionOp& op, int rows) {
  return op.batch.decoding * op.cache.heads * ceil_div(op.group(), rows);
}

// The blocks that each tile should have, or none if another form suits the batch better.
int cluster_blocks(const AttentionOp& op) {
  if (op.value_column == 0 || max(op.key_width, op.value_width) > 128) return 0;
  if (op.batch_invariant || op.batch.skewed || !Card::current().runs_hopper_code()) return 0;
  const int affordable = 3 * multiprocessor_count() / (2 * decoding_tiles(op, 8));
  if (op.group() > 8 && affordable < 2) return 0;  // they would read each key twice
  if (op.window > 0 && affordable == 0) return 0;  // a warp is enough for so few keys
  if (op.batch.has_long_context && op.window == 0 && affordable > 2 * Cluster::kMaxBlocks) return 0;
  const int useful = op.window > 0 ? ceil_div(op.window, 64) : Cluster::kMaxBlocks;
  return static_cast<int>(
      std::bit_floor<unsigned>(std::clamp(min(affordable, useful), 1, Cluster::kMaxBlocks)));
}

void decode_in_clusters(AttentionParams params, int blocks, Stream stream) {
  with_shape<AttentionForm::clustered>(params.op, [&]<class Shape>(Shape) {
    params.results.strands = Strands::exactly(blocks * Shape::kRings, true);
    launch_blocks<Shape>(params, dim3(decoding_tiles(params.op, Shape::kRows) * blocks), stream, blocks);
  });
}

template <class Shape>
int resident_blocks() {
  return min(multiprocessor_count(), kMaxMultiprocessors) * Shape::kResidents;
}

template <class Shape>
Strands decoding_strands(const AttentionOp& op) {
  return Strands::for_decoding(op, decoding_tiles(op, Shape::kRows), resident_blocks<Shape>(),
                               Shape::kInvariantStrands);
}

// Each strand's block would repeat RoPE, in wave after wave.
bool has_many_strands(const AttentionOp& op) {
  return with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const Strands strands = decoding_strands<Shape>(op);
    return strands.apart && strands.least * decoding_tiles(op, Shape::kRows) > 2 * resident_blocks<Shape>();
  });
}

// Strands apart still have to be merged.
StrandResults decode(AttentionParams params, Context context) {
  const AttentionOp& op = params.op;
  if (const int blocks = cluster_blocks(op)) {
    decode_in_clusters(params, blocks, context.stream);
    return {};
  }
  with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const int tiles = decoding_tiles(op, Shape::kRows);
    const Strands strands = decoding_strands<Shape>(op);
    Carver scratch(context.scratch);
    const StrandBuffers buffers(scratch, size_t{1} * strands.most * op.batch.decoding * op.heads,
                                Shape::kValueWidth);
    params.results = {strands, Shape::kStepKeys, Shape::kValueWidth, buffers.masses, buffers.values};
    if (strands.apart) return launch_blocks<Shape>(params, dim3(tiles, strands.most), context.stream);
    launch_blocks<typename Shape::template As<AttentionForm::in_turn>>(params, dim3(tiles), context.stream);
  });
  return params.results;
}

}  // namespace

size_t attention_scratch_bytes(const AttentionOp& op) {
  return with_shape<AttentionForm::apart>(op, [&]<class Shape>(Shape) {
    const size_t blocks =
        Strands::most_blocks(kMaxMultiprocessors * Shape::kResidents, Shape::kInvariantStrands);
    const size_t rows =
        min(blocks * min(op.group(), Shape::kRows), size_t{Strands::kMax} * op.batch.tokens * op.heads);
    return carved_size<StrandBuffers>(rows, Shape::kValueWidth);
  });
}

void attend_decoding(const AttentionOp& op, Context context) {
  if (op.batch.decoding == 0) return;
  const StrandResults results = decode({op}, context);
  if (results.strands.apart) merge_strands(op, results, context.stream);
}

void attend_prompts(const AttentionOp& op, Stream stream) {
  if (op.batch.decodes()) return;
  with_shape<AttentionForm::prompts>(op, [&]<class Shape>(Shape) {
    const dim3 blocks(QueryTile::prompt_tiles(op.batch, op.group(), Shape::kRows) * op.cache.heads);
    launch_blocks<Shape>({op, {Strands::exactly(op.batch_invariant ? Shape::kInvariantStrands : 1)}}, blocks,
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
         rope.query.column + rope.query.width == attention.key_width && !has_many_strands(attention);
}

bool rotate_and_attend(const RopeAttentionOp& op, Context context) {
  const StrandResults results = decode({.op = op.attention, .rotates = true, .rope = op.rope}, context);
  if (!results.strands.apart) return false;
  const bool projects = op.projection && merge_can_project(op.attention, *op.projection);
  if (projects) {
    merge_and_project(op.attention, results, *op.projection, context.stream);
  } else {
    merge_strands(op.attention, results, context.stream);
  }
  return projects;
}

}  // namespace expertly::gpu
