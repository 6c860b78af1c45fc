// From the options about drafts to what the decoder and the pipeline need.
#pragma once

#include "engine/pipeline.h"
#include "model/decoder.h"

namespace expertly {

// Checks the options, and returns the draft that they ask for. A separate one's tensors join `tensors`.
DraftSpec draft_to_load(const ModelSpec& spec, std::vector<Incoming>& tensors, const LlmOptions& options);

// That a step may verify for one sequence.
int most_drafts(const Decoder& decoder, const LlmOptions& options);

Drafting plan_drafting(const Decoder& decoder, const SlotTable& table, Device device,
                       const LlmOptions& options);

// Ranks have shares of different sizes, and must choose the same number of drafts.
void agree_on(StepCosts& costs, const Ranks& ranks);

}  // namespace expertly
