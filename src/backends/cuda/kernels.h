// The kernels that need nothing newer than sm_80. Every GPU backend uses them.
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
void attend(const AttentionOp& op, Context context);

}  // namespace expertly::gpu
