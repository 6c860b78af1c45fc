// The kernels that need neither TMA nor wgmma. Every GPU backend uses them.
#pragma once

#include "ops/backend.h"

namespace expertly::gpu {

constexpr int kMaxNormWidth = 16384;

void choose_experts(const RouteOp& op, const float* products, Stream stream);
void normalize(const NormOp& op, Stream stream);
void rotate(const RopeOp& op, Stream stream);
void sample(const SampleOp& op, Stream stream);
void run_job(const Job& job, Stream stream);

size_t attention_scratch_bytes(const AttentionOp& op);
void attend_decoding(const AttentionOp& op, Context context);
void attend_prompts(const AttentionOp& op, Stream stream);

// RoPE inside the attention kernel, for the batches and shapes that allow it.
bool fuses(const RopeAttentionOp& op);
bool rotate_and_attend(const RopeAttentionOp& op, Context context);  // whether it did the projection too

}  // namespace expertly::gpu
