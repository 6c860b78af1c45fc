#pragma once

#include "engine/cache_layout.h"
#include "expertly/llm.h"
#include "model/decoder.h"

namespace expertly {

// The most tokens in one attention group's step.
int choose_step_tokens(Device device, int groups, const LlmOptions& options);

// Shares the device's free memory between weights, scratch and cache, before any of them is allocated.
Limits plan_capacity(const Decoder& decoder, size_t weight_bytes, Device device, const LlmOptions& options);

}  // namespace expertly
