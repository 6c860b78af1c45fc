#include "engine/sampler.h"

#include <bit>

#include "expertly/llm.h"

namespace expertly {

void Sampling::emit(Program& program, int rows, const Head& head, const SampleRule* rules, Sample* samples,
                    int* tokens) const {
  for (int first = 0; first < rows; first += rows_at_once) {
    const int count = min(rows - first, rows_at_once);
    head(first, count, scratch.logits);
    const Program::Scope scope(program);  // the layers are done with their scratch
    float* adjusted = adjusts ? program.buffers().take<float>(size_t{1} * count * vocab) : nullptr;
    program.add(SampleOp{.rows = count,
                         .vocab = vocab,
                         .logits = scratch.logits,
                         .rules = rules + first,
                         .slices = scratch.slices,
                         .samples = samples,
                         .tokens = tokens + first,
                         .adjusted = adjusted,
                         .words = words,
                         .history = history});
  }
}

ReportMemory::ReportMemory(const Runtime& runtime, int rows, int vocab)
    : runtime_(runtime),
      vocab_(vocab),
      capacity_(rows *
                SampleReport{.with_rank = true, .top_count = SamplingParams::kMaxTopLogprobs}.bytes(vocab)),
      memory_(runtime.allocate_host(capacity_)) {}

void ReportMemory::assign(std::span<SampleRule> rules) {
  size_t needed = 0;
  for (const SampleRule& rule : rules) needed += rule.report.bytes(vocab_);
  if (needed > capacity_) {
    memory_ = runtime_.allocate_host(std::bit_ceil(needed));
    capacity_ = std::bit_ceil(needed);
  }
  auto* next = static_cast<std::byte*>(memory_.get());
  for (SampleRule& rule : rules) {
    rule.report.results = next;
    next += rule.report.bytes(vocab_);
  }
}

}  // namespace expertly
