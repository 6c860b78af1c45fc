#pragma once

#include "engine/cache_layout.h"
#include "expertly/llm.h"
#include "model/decoder.h"

namespace expertly {

// The most tokens in one attention group's step. A sparse model's limits may have fewer.
int choose_step_tokens(Device device, int groups, const LlmOptions& options);

// What the options ask for, with the most pages that could be wanted.
Limits wanted_limits(const Decoder& decoder, Device device, const LlmOptions& options);

// Shares the device's free memory between weights, scratch and cache, before any of them is allocated.
Limits plan_capacity(const Decoder& decoder, size_t weight_bytes, Device device, const LlmOptions& options);

}  // namespace expertly
