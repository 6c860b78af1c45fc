// A request inside the engine, and its share of a step.
#pragma once

#include <chrono>

#include "core/common.h"
#include "engine/prefix_index.h"
#include "expertly/llm.h"

namespace expertly {

// A running sequence's share of the cache. Only CacheManager changes it.
struct Holding {
  struct Table {
    std::vector<int> pages;  // the block table: one for each kPageTokens positions
    int first_held = 0;      // those before it have slid out of the window, and are 0
  };
  struct Snapshot {
    int page = 0;
    int position = 0;
  };

  std::vector<Table> tables{};  // for each group

  bool publishes = false;  // it offers its full pages to the prefix cache
  int published = 0;
  Prefix prefix = kEmptyPrefix;  // of the published pages

  // Only for a model with recurrent state.
  int state = 0;
  int state_source = StateSlots::kZero;  // what its next step starts from
  int branch = 0;                        // where it leaves a cached prefix that had no snapshot there
  Snapshot pending{};                    // which a step will fill, or may have filled
  int last_snapshot = 0;                 // the latest from decoding, which the next one replaces
  Prefix last_snapshot_prefix = kEmptyPrefix;
};

struct TextGroup;

struct Sequence {
  static constexpr int kMaxHintTokens = 160;

  int64_t id = 0;
  std::vector<int> tokens;  // the prompt, then the tokens that the host has received
  int prompt_tokens = 0;
  int max_length = 0;
  SamplingParams params;              // with a seed, and with the end tokens among the stop tokens
  std::map<int, float> early_bias{};  // logit_bias with the stop tokens barred, for the first min_tokens
  std::vector<int32_t> mask{};        // for the next token; empty until it is given
  int unmasked_tokens = 0;            // of a masked request's output, that need no mask
  std::vector<int32_t> fixed_mask{};  // of allowed_token_ids
  std::vector<int> bad_words{};       // as Adjustment holds them
  bool uses_prefix_cache = true;

  // Only with drafts by lookup.
  std::shared_ptr<TextGroup> group{};
  int place_in_group = 0;
  int noted_tokens = 0;     // that the group has seen
  std::vector<int> hint{};  // from the group, for the step being launched
  bool repeats = false;     // its last few tokens occur earlier, in its own text or its group's

  // A run lasts from admission to preemption or the end.
  struct Run {
    bool active = false;
    bool decoding = false;  // the device has its next token, in its cursor
    int cursor = 0;
    Holding cache{};
    int cached_tokens = 0;  // that came from the prefix cache
    int computed_tokens =
        0;  // that the cache will hold after the steps launched so far, if they keep no draft
    int pending_drafts = 0;   // that those steps may yet keep
    int pending_samples = 0;  // those of the steps that sample for it, and whose results the host lacks
    std::vector<float> prompt_logprobs{};
    std::vector<TopLogprobs> prompt_top_logprobs{};
    std::vector<int> prompt_ranks{};
  } run{};
  int runs_ended = 0;
  int64_t arrival_step = 0;
  int overtaken = 0;  // by this many short prompts, while it was first in the queue
  int reported = 0;   // tokens whose experts have been handed out
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
  std::chrono::duration<double> queued{};  // until its first run

  int length() const { return static_cast<int>(tokens.size()); }

  // In group 0, which keeps every position.
  int slot(int position) const {
    return run.cache.tables[0].pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
  }

  // The first position whose logits are needed.
  int first_output() const {
    if (!params.prompt_logprobs || length() > prompt_tokens) return length() - 1;
    return min(max(params.prompt_logprobs_start, 1), prompt_tokens) - 1;
  }

  // The token at this position is among the first min_tokens of the output.
  bool is_early(int position) const { return position - prompt_tokens < params.min_tokens; }

  // The token at this position cannot be drawn until the caller has sent a mask for it.
  bool needs_mask(int position) const { return params.masked && position - prompt_tokens >= unmasked_tokens; }

  // The furthest position at which the next step can draw its first token.
  int next_draw() const { return run.decoding ? run.computed_tokens + run.pending_drafts + 1 : length(); }

  // A mask serves one step, and is cleared when that step's token arrives.
  bool awaits_mask() const { return mask.empty() ? needs_mask(next_draw()) : run.pending_samples > 0; }
};

// A sequence's tokens in one step. The last `rows` of them, always at least one, get logits.
struct Chunk {
  enum class Kind : uint8_t {
    prefill,  // positions [begin, end), whose tokens the host knows
    decode,   // the token in its cursor, and drafts. They begin no sooner than `begin`, and end by `end`
  };

  std::shared_ptr<Sequence> sequence;
  int run = 0;
  Kind kind = Kind::prefill;
  int begin = 0, end = 0;
  int tokens = 0;
  int first_row = 0, rows = 0;
  bool samples = false;  // it draws the next token; in decoding, every row draws one
  int max_kept = 0;      // of its drafts
  StateSlots state{};
  bool repeats = false;  // as its sequence did when this was planned

  bool decodes() const { return kind == Kind::decode; }
  int drafts() const { return decodes() ? tokens - 1 : 0; }

  // The sequence was preempted or ended after this was planned, so the results are not wanted.
  bool stale() const { return run != sequence->runs_ended; }
};

}  // namespace expertly
