// Prefill attention as a persistent kernel. Its thread blocks take tiles from a queue, the longest first.
#include "backends/hopper/attention.h"

#include "backends/cuda/launch.cuh"
#include "backends/hopper/attention_rows.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/sync.cuh"

namespace expertly::hopper {
namespace {

// KV heads are taken in sections whose keys and values stay in Hopper's 50 MB of L2, with room for the
// queries.
constexpr int64_t kSectionBytes = 32 << 20;

__global__ void reset_kernel(int* claimed) {
  gpu::launch_dependents_and_wait();
  *claimed = 0;
}

template <class Ring>
__device__ __forceinline__ void take_tiles(const PrefillParams& params, Ring& ring, ThreadCoords coords) {
  using Turns = PingPong<Ring::kGroups>;
  if (coords.group == Ring::kGroups - 1) Turns::pass(coords.group);
  Cursor<Ring::kStages> cursor;
  for (uint32_t parity = 0;; parity ^= 1) {
    ring.of_queries.full.wait(parity);
    const PrefillTile& next = ring.tile;
    const PrefillTile tile{uniform(next.first_token), uniform(next.tokens),     uniform(next.first_position),
                           uniform(next.first_head),  uniform(next.first_page), uniform(next.kv_tiles)};
    if (tile.tokens == 0) break;
    PrefillConsumer<Ring>(params, ring, coords, tile).run(cursor);
  }
  if (coords.group == 0) Turns::take(coords.group);  // the turn that nobody needed
}

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillParams params) {
  static_assert(sizeof(Ring) <= gpu::kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t prefill_memory[];
  Ring& ring = *reinterpret_cast<Ring*>(prefill_memory);
  if (threadIdx.x == 0) ring.init(params.cluster);
  __syncthreads();
  if (params.cluster > 1) {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
  gpu::launch_dependents_and_wait();

  // The last warpgroup is the producer, of which one thread works. The others are consumers.
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp >= 4 * Ring::kGroups) {
    ptx::shrink_registers_to<Ring::kProducerRegisters>();
    if (warp == 4 * Ring::kGroups && ptx::elect_one()) PrefillProducer<Ring>(params, ring).run();
  } else {
    ptx::grow_registers_to<Ring::kConsumerRegisters>();
    take_tiles(params, ring, {warp / 4, warp % 4, static_cast<int>(threadIdx.x % 32)});
  }
}

CUtensorMap map_pages(const bf16* data, int64_t width, int64_t pages) {
  return map_rows(data, width, {kPageTokens, width, kPageTokens}, {pages, width * kPageTokens, 1});
}

CUtensorMap map_queries(const PrefillParams& params, const bf16* data, int width, int64_t stride) {
  return map_rows(data, width, {params.op.heads, width, params.group},
                  {params.op.batch.tokens, stride, params.tile_tokens});
}

// Clusters have no queue, so they need tiles whose lengths fall evenly: those of one prompt. And they gain
// only on long runs of keys.
bool suits_clusters(const AttentionOp& op) {
  constexpr int64_t kManyKeys = 2048;  // for each token, on average
  const Batch& batch = op.batch;
  return op.window <= 0 && batch.sequences == batch.decoding + 1 &&
         batch.prompt_pairs >= kManyKeys * (batch.tokens - batch.decoding);
}

// If `expanded` is given, `op` is its absorbed form.
template <class Ring>
void launch_as(const AttentionOp& op, const ExpandedAttentionOp* expanded, Context context,
               const gpu::QuantizeOp& rounded = {}) {
  const Batch& batch = op.batch;
  if (batch.decodes()) return;
  PrefillParams params{.op = op,
                       .first_head = expanded ? expanded->first_head : 0,
                       .kv_heads = expanded ? expanded->heads : op.cache.heads,
                       .group = expanded ? 1 : op.group(),
                       .cluster = Ring::kMayCluster && suits_clusters(op) ? 2 : 1,
                       .claimed = Carver(context.scratch).take<int>(1),
                       .codes = rounded.codes,
                       .scales = rounded.scales};
  params.tile_tokens = Ring::kRows / params.group;
  params.queries = map_queries(params, op.queries, op.key_width, int64_t{op.heads} * op.key_width);
  params.cache = map_pages(op.cache.entry(0, 0), op.cache.width, int64_t{op.cache.pages} * op.cache.heads);
  constexpr int64_t kEntryWidth = 2 * Ring::kValueBlocks * kBlockColumns;
  if (expanded) {
    params.op.y = expanded->y;
    params.own_queries =
        map_queries(params, expanded->queries, Ring::kKeyBlocks * kBlockColumns, expanded->query_stride);
    params.own_entries = map_pages(expanded->entries, expanded->heads * kEntryWidth, batch.prompt_pages);
  }

  const int64_t head_bytes = int64_t{sizeof(bf16)} * kEntryWidth * kPageTokens * batch.prompt_pages;
  int section = params.kv_heads;
  while (section > 1 && (params.kv_heads % section != 0 || section * head_bytes > kSectionBytes)) --section;
  const int tiles = gpu::QueryTile::prefill_tiles(batch, 1, params.cluster * params.tile_tokens);
  params.section_heads = section;
  params.section_tiles = section * tiles;

  const dim3 blocks(params.cluster * min(tiles * params.kv_heads, multiprocessor_count() / params.cluster));
  gpu::launch(reset_kernel, {dim3(1), 1}, context.stream, params.claimed);
  gpu::launch(prefill_kernel<Ring>,
              {blocks, Ring::kThreads, sizeof(Ring), static_cast<unsigned>(params.cluster)}, context.stream,
              params);
}

}  // namespace

// The scale must be positive, because a row's greatest score is found before it is scaled.
bool has_prompt_kernel(const AttentionOp& op) {
  const int width = op.key_width;
  return (width == 64 || width == 128 || width == 256) && op.value_column == width &&
         op.value_width == width && op.group() <= 128 && op.scale > 0;
}

bool has_prompt_kernel(const ExpandedAttentionOp& op) {
  return op.key_width == 128 && op.rotary_width() == 64 && op.value_width == 128 && op.absorbed.scale > 0;
}

void attend_prompts(const AttentionOp& op, Context context, const gpu::QuantizeOp& rounded) {
  if (op.key_width == 64) return launch_as<PrefillRing<64, 64>>(op, nullptr, context);
  if (op.key_width == 128) return launch_as<PrefillRing<128, 128>>(op, nullptr, context, rounded);
  launch_as<PrefillRing<256, 256>>(op, nullptr, context, rounded);
}

void attend_prompts(const ExpandedAttentionOp& op, Context context) {
  launch_as<PrefillRing<192, 128>>(op.absorbed, &op, context);
}

}  // namespace expertly::hopper
