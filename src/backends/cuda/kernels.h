// The kernels that need neither TMA nor wgmma. Every GPU backend uses them.
#pragma once

#include "backends/cuda/dispatch.h"
#include "ops/backend.h"

namespace expertly::gpu {

constexpr int kMaxNormWidth = 16384;

void choose_experts(const RouteOp& op, const float* raw_logits, Stream stream);
// If `rounded` has rows, it also makes that FP8 copy of y.
void normalize(const NormOp& op, const QuantizeOp& rounded, Stream stream);
void rotate(RopeOp op, Context context);
void sample(const SampleOp& op, Stream stream);
void run_rows(const RowOp& op, Stream stream);
void run_job(const Job& job, Stream stream);

size_t attention_scratch_bytes(const AttentionOp& op);
void attend_decoding(const AttentionOp& op, Context context);
void attend_prompts(const AttentionOp& op, Stream stream);

// fuses() says whether the attention kernel can do this batch's RoPE too. If so, rotate_and_attend() does
// both.
bool fuses(const RopeAttentionOp& op);

// What rotate_and_attend() did beyond its two operations.
struct FusedAfter {
  bool projection_or_gate = false;
  bool rounded = false;  // it stored the FP8 copy, if that has rows, in place of y
};
FusedAfter rotate_and_attend(const RopeAttentionOp& op, const QuantizeOp& rounded, Context context);

}  // namespace expertly::gpu
