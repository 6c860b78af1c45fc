// Prompt attention as a persistent kernel. Its thread blocks take tiles from a queue, the longest first.
#include "backends/hopper/attention.h"

#include "backends/cuda/launch.cuh"
#include "backends/hopper/attention_rows.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper {
namespace {

constexpr int64_t kSectionBytes = 32 << 20;

__global__ void reset_kernel(int* claimed) {
  gpu::launch_dependents_and_wait();
  *claimed = 0;
}

template <class Ring>
__device__ __forceinline__ void take_tiles(const PromptParams& params, Ring& ring, Seat seat) {
  using Turns = ProductTurns<Ring::kGroups>;
  if (seat.group == Ring::kGroups - 1) Turns::pass(seat.group);
  Cursor<Ring::kStages> cursor;
  for (uint32_t parity = 0;; parity ^= 1) {
    ring.of_queries.full.wait(parity);
    const PromptTile& next = ring.tile;
    const PromptTile tile{uniform(next.first_token), uniform(next.tokens),     uniform(next.first_position),
                          uniform(next.first_head),  uniform(next.first_page), uniform(next.steps)};
    if (tile.tokens == 0) break;
    PromptRows<Ring>(params, ring, seat, tile).run(cursor);
  }
  if (seat.group == 0) Turns::take(seat.group);  // the turn that nobody needed
}

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 1)
    prompt_kernel(const __grid_constant__ PromptParams params) {
  static_assert(sizeof(Ring) <= gpu::kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t prompt_memory[];
  Ring& ring = *reinterpret_cast<Ring*>(prompt_memory);
  if (threadIdx.x == 0) ring.init();
  __syncthreads();
  gpu::launch_dependents_and_wait();

  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp >= 4 * Ring::kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Ring::kLoaderRegisters));
    if (warp == 4 * Ring::kGroups && elect_one()) PromptLoader<Ring>(params, ring).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Ring::kRowRegisters));
    take_tiles(params, ring, {warp / 4, warp % 4, static_cast<int>(threadIdx.x % 32)});
  }
}

CUtensorMap map_pages(const bf16* data, int64_t width, int64_t pages) {
  return map_rows(data, width, {kPageTokens, width, kPageTokens}, {pages, width * kPageTokens, 1});
}

CUtensorMap map_queries(const PromptParams& params, const bf16* data, int width, int64_t stride) {
  return map_rows(data, width, {params.op.heads, width, params.group},
                  {params.op.batch.tokens, stride, params.tile_tokens});
}

// With `expanded`, op is its absorbed form.
template <class Ring>
void launch_as(const AttentionOp& op, const ExpandedAttentionOp* expanded, Context context) {
  const Batch& batch = op.batch;
  if (batch.decodes()) return;
  PromptParams params{.op = op,
                      .first_head = expanded ? expanded->first_head : 0,
                      .kv_heads = expanded ? expanded->heads : op.cache.heads,
                      .group = expanded ? 1 : op.group(),
                      .claimed = Carver(context.scratch).take<int>(1)};
  params.tile_tokens = Ring::kRows / params.group;
  params.queries = map_queries(params, op.queries, op.key_width, int64_t{op.heads} * op.key_width);
  params.cache = map_pages(op.cache.data, op.cache.width, int64_t{op.cache.pages} * op.cache.heads);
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
  const int tiles = gpu::QueryTile::prompt_tiles(batch, 1, params.tile_tokens);
  params.section_heads = section;
  params.section_tiles = section * tiles;

  const dim3 blocks(min(tiles * params.kv_heads, multiprocessor_count()));
  gpu::launch(reset_kernel, {dim3(1), 1}, context.stream, params.claimed);
  gpu::launch(prompt_kernel<Ring>, {blocks, Ring::kThreads, sizeof(Ring)}, context.stream, params);
}

}  // namespace

// A row's greatest score is found before it is scaled.
bool has_prompt_kernel(const AttentionOp& op) {
  const int width = op.key_width;
  return (width == 64 || width == 128) && op.value_column == width && op.value_width == width &&
         op.group() <= 128 && op.scale > 0;
}

bool has_prompt_kernel(const ExpandedAttentionOp& op) {
  return op.key_width == 128 && op.rotary_width() == 64 && op.value_width == 128 && op.absorbed.scale > 0;
}

void attend_prompts(const AttentionOp& op, Context context) {
  if (op.key_width == 64) return launch_as<PromptRing<64, 64>>(op, nullptr, context);
  launch_as<PromptRing<128, 128>>(op, nullptr, context);
}

void attend_prompts(const ExpandedAttentionOp& op, Context context) {
  launch_as<PromptRing<192, 128>>(op.absorbed, &op, context);
}

}  // namespace expertly::hopper
