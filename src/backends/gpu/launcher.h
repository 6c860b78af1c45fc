// Turns operations into launches: which kernel each one takes, and which neighbours share one.
#pragma once

#include "backends/gpu/backend.h"

namespace expertly::gpu {

// Empty if the one-kernel MoE block can run these experts.
std::string why_not_mega(const ExpertsOp& op);

// Whether prompts go to Hopper's own attention kernel.
bool takes_wgmma(const Kernels& kernels, const AttentionOp& op);

void launch_all(const Kernels& kernels, std::span<const Instruction> instructions, Stream stream);

}  // namespace expertly::gpu
