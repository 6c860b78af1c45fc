#include "engine/capacity.h"

#include <algorithm>

#include "core/check.h"
#include "engine/runner.h"

namespace expertly {
namespace {

constexpr int kMaxStepTokens = 1 << 16;
constexpr int kMaxSequences = 1 << 13;
constexpr int kMaxCacheTokens = 1 << 30;

int checked(const char* name, int value, int most) {
  EX_CHECK(value >= 1 && value <= most, "{} is {}, and must be 1 to {}", name, value, most);
  return value;
}

int pages_for(int tokens) { return ceil_div(tokens, kPageTokens) + 1; }

// With the most pages that could be wanted.
Limits wanted_limits(const ModelSpec& spec, bool on_gpu, const LlmOptions& options) {
  const int context = options.max_context.value_or(spec.max_positions);
  EX_CHECK(context >= 1 && context <= spec.max_positions,
           "max_context is {}, and for this model must be 1 to {}", context, spec.max_positions);
  const int step_tokens =
      checked("step_tokens", options.step_tokens.value_or(on_gpu ? 8192 : 512), kMaxStepTokens);
  const int sequences =
      std::min(checked("max_sequences", options.max_sequences.value_or(on_gpu ? 1024 : 256), kMaxSequences),
               step_tokens);
  const int64_t fillable = sequences * round_up(int64_t{context}, kPageTokens);
  const int cache_tokens =
      checked("cache_tokens", options.cache_tokens.value_or(std::min<int64_t>(fillable, kMaxCacheTokens)),
              kMaxCacheTokens);
  const int pages = pages_for(cache_tokens);
  EX_CHECK(pages_for(options.max_context.value_or(1)) <= pages,
           "max_context is {}, which is more than cache_tokens ({})", context, cache_tokens);
  return {step_tokens, sequences, pages, std::min(context, (pages - 1) * kPageTokens)};
}

}  // namespace

Limits plan_capacity(const Decoder& decoder, size_t weight_bytes, Device device, const LlmOptions& options) {
  EX_CHECK(options.memory_fraction > 0 && options.memory_fraction <= 1,
           "memory_fraction is {}, and must be above 0 and at most 1", options.memory_fraction);
  Limits limits = wanted_limits(decoder.spec(), device.is_gpu(), options);
  const size_t free = Runtime::of(device).memory().free;
  const auto budget = static_cast<size_t>(options.memory_fraction * static_cast<double>(free));
  const size_t fixed = weight_bytes + Runner::work_bytes(decoder, limits);
  const size_t page_bytes = Runner::page_bytes(decoder);
  const size_t least_cache =
      pages_for(options.cache_tokens.value_or(options.max_context.value_or(1))) * page_bytes;
  const std::string reason = options.cache_tokens ? fmt::format(" for cache_tokens {}", *options.cache_tokens)
                             : options.max_context ? fmt::format(" for max_context {}", *options.max_context)
                                                   : "";
  EX_CHECK(fixed + least_cache <= budget,
           "not enough memory on {}: the model needs {} (weights {}, scratch {}, KV cache {}{}), and "
           "memory_fraction {} of the free {} is {}",
           device.name(), human_bytes(fixed + least_cache), human_bytes(weight_bytes),
           human_bytes(fixed - weight_bytes), human_bytes(least_cache), reason, options.memory_fraction,
           human_bytes(free), human_bytes(budget));
  limits.pages = static_cast<int>(std::min<size_t>(limits.pages, (budget - fixed) / page_bytes));
  limits.context = std::min(limits.context, (limits.pages - 1) * kPageTokens);
  return limits;
}

}  // namespace expertly
