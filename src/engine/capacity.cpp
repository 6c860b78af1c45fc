#include "engine/capacity.h"

#include <algorithm>
#include <ranges>

#include "core/check.h"
#include "engine/draft_options.h"
#include "engine/runner.h"

namespace expertly {
namespace {

constexpr int kMaxStepTokens = 1 << 16;
constexpr int kMaxSequences = 1 << 13;
constexpr int kMaxCacheTokens = 1 << 30;
constexpr int kMaxSnapshots = 256;  // beyond the pages that idle sequences leave

int checked(const char* name, int value, int most) {
  EX_CHECK(value >= 1 && value <= most, "{} is {}, and must be 1 to {}", name, value, most);
  return value;
}

// The largest value in [least, most] that fits, or `least`. Larger values never fit better.
template <class Fits>
int largest(int least, int most, const Fits& fits) {
  const auto rest = std::views::iota(least + 1, max(most, least) + 1);
  return least + static_cast<int>(std::ranges::partition_point(rest, fits) - rest.begin());
}

int longest_context(const CacheLayout& cache, const Limits& limits) {
  return largest(1, limits.context,
                 [&](int length) { return cache.pages_for(length, limits.drafts) <= limits.pages; });
}

bool has_indexer(const LayerSpec& layer) {
  return std::visit(
      [](const auto& mixer) {
        if constexpr (requires { mixer.indexer; }) return mixer.indexer.has_value();
        return false;
      },
      layer.mixer);
}

// Sparse models are wide, and made for contexts at which memory is worth more as cache. So their default step
// loses up to half of its tokens, if that brings the scratch under a bound. A verified token's records take
// about ten times the scratch of a prompt's token, so they get only the room that is left, beyond a few.
void shorten_step(Limits& limits, const Decoder& decoder, const LlmOptions& options) {
  constexpr size_t kScratchBound = size_t{2040} << 20;  // under 2 GiB, also once it is rounded up to pages
  constexpr int kParts = 16, kFewRecords = 256;
  if (options.step_tokens || std::ranges::none_of(decoder.spec().layers, has_indexer)) return;
  const auto fits = [&](const Limits& tried) { return Runner::work_bytes(decoder, tried) < kScratchBound; };
  const auto with_parts = [&](int parts) {
    Limits shorter = limits;
    shorter.step_tokens =
        max(limits.step_tokens * parts / kParts, options.max_sequences ? limits.sequences : 1);
    shorter.sequences = min(limits.sequences, shorter.step_tokens);
    shorter.records = kFewRecords * parts / kParts;
    return shorter;
  };
  if (fits(limits) || !fits(with_parts(kParts / 2))) return;
  const Limits shorter =
      with_parts(largest(kParts / 2, kParts, [&](int parts) { return fits(with_parts(parts)); }));
  const auto with_records = [&](int records) {
    Limits roomier = shorter;
    roomier.records = records;
    return roomier;
  };
  limits = with_records(
      largest(shorter.records, limits.records, [&](int records) { return fits(with_records(records)); }));
}

// States and entries share the cache's memory as if every sequence had kUsualLength tokens, or the whole
// context if that is less. A quarter of the states are left for snapshots. `least_pages` must still fit.
void fit_states(Limits& limits, const CacheLayout& cache, size_t cache_budget, int least_pages,
                const LlmOptions& options) {
  constexpr int kUsualLength = 8192;
  if (!cache.has_state()) return;
  Limits one = limits;
  one.context = min(limits.context, kUsualLength);
  one.pages = cache.pages_for(one.context, limits.drafts);
  one.state_pages = 0;
  const size_t entries = cache.bytes(one) - cache.state_bytes();
  const size_t entries_for_each_state = entries * 3 / 4;
  const auto share = static_cast<int>(
      min<size_t>(cache_budget / (cache.state_bytes() + entries_for_each_state), limits.state_pages));
  const int affordable = largest(0, share, [&](int states) {
    Limits least = limits;
    least.pages = least_pages;
    least.state_pages = states;
    return cache.bytes(least) <= cache_budget;
  });
  if (!options.max_sequences) limits.sequences = std::clamp(affordable * 3 / 4, 1, limits.sequences);
  limits.state_pages = max(affordable, limits.sequences + 1);
}

}  // namespace

// The experts take every group's tokens at once, so the groups share a step's size.
int choose_step_tokens(Device device, int groups, const LlmOptions& options) {
  const int usual = device.is_gpu() ? max(8192 / groups, 1024) : 512;
  return checked("step_tokens", options.step_tokens.value_or(usual), kMaxStepTokens / groups);
}

Limits wanted_limits(const Decoder& decoder, Device device, const LlmOptions& options) {
  EX_CHECK(options.memory_fraction > 0 && options.memory_fraction <= 1,
           "memory_fraction is {}, and must be above 0 and at most 1", options.memory_fraction);
  const CacheLayout cache(decoder.caches());
  const ModelSpec& spec = decoder.spec();
  const int context = options.max_context.value_or(spec.max_positions);
  EX_CHECK(context >= 1 && context <= spec.max_positions,
           "max_context is {}, and for this model must be 1 to {}", context, spec.max_positions);
  const bool on_gpu = device.is_gpu();
  const int step_tokens = choose_step_tokens(device, decoder.ranks().groups(), options);
  const int sequences =
      std::min(checked("max_sequences", options.max_sequences.value_or(on_gpu ? 1024 : 256), kMaxSequences),
               step_tokens);
  const int64_t fillable = sequences * round_up(int64_t{context}, kPageTokens);
  const int cache_tokens =
      checked("cache_tokens", options.cache_tokens.value_or(std::min<int64_t>(fillable, kMaxCacheTokens)),
              kMaxCacheTokens);
  // A slot's number must fit in 32 bits, however many groups share a pool.
  const int most_pages = kMaxCacheTokens / kPageTokens / static_cast<int>(cache.groups().size());
  Limits limits{.step_tokens = step_tokens,
                .sequences = sequences,
                .pages = min(ceil_div(cache_tokens, kPageTokens), most_pages) + 1,
                .context = context,
                .state_pages = cache.has_state() ? sequences + min(2 * sequences, kMaxSnapshots) : 0,
                .drafts = most_drafts(decoder, options)};
  limits.context = longest_context(cache, limits);
  EX_CHECK(limits.context >= options.max_context.value_or(1),
           "max_context is {}, which is more than cache_tokens ({}) can hold", context, cache_tokens);
  shorten_step(limits, decoder, options);
  return limits;
}

Limits plan_capacity(const Decoder& decoder, size_t weight_bytes, Device device, const LlmOptions& options) {
  const CacheLayout cache(decoder.caches());
  Limits limits = wanted_limits(decoder, device, options);
  const size_t free = Runtime::of(device).memory().free;
  const auto budget = static_cast<size_t>(options.memory_fraction * static_cast<double>(free));
  const size_t fixed = weight_bytes + Runner::work_bytes(decoder, limits);
  const int least_pages =
      options.cache_tokens ? limits.pages : cache.pages_for(options.max_context.value_or(1), limits.drafts);
  fit_states(limits, cache, budget - min(fixed, budget), least_pages, options);

  const auto cache_bytes = [&](int pages) {
    Limits with_those = limits;
    with_those.pages = pages;
    return cache.bytes(with_those);
  };
  std::string reason = options.cache_tokens  ? fmt::format(" for cache_tokens {}", *options.cache_tokens)
                       : options.max_context ? fmt::format(" for max_context {}", *options.max_context)
                                             : "";
  if (cache.has_state())
    reason += fmt::format(", with a state of {} for each of max_sequences {}",
                          human_bytes(cache.state_bytes()), limits.sequences);
  const size_t least_cache = cache_bytes(least_pages);
  EX_CHECK(fixed + least_cache <= budget,
           "not enough memory on {}: the model needs {} (weights {}, scratch {}, KV cache {}{}), and "
           "memory_fraction {} of the free {} is {}",
           device.name(), human_bytes(fixed + least_cache), human_bytes(weight_bytes),
           human_bytes(fixed - weight_bytes), human_bytes(least_cache), reason, options.memory_fraction,
           human_bytes(free), human_bytes(budget));

  limits.pages =
      largest(least_pages, limits.pages, [&](int pages) { return fixed + cache_bytes(pages) <= budget; });
  limits.context = longest_context(cache, limits);
  return limits;
}

}  // namespace expertly
