// A request inside the engine, and its share of a step.
#pragma once

#include "engine/pages.h"
#include "expertly/llm.h"

namespace expertly {

struct Limits {
  int step_tokens;
  int sequences;  // at most step_tokens
  int pages;      // with page 0
  int context;    // at most what the other pages hold
};

struct Sequence {
  int64_t id = 0;
  std::vector<int> tokens;  // the prompt, then the tokens that the host has received
  int prompt_tokens = 0;
  int max_length = 0;
  SamplingParams params;              // with a seed, and with the end tokens among the stop tokens
  std::map<int, float> early_bias{};  // logit_bias with the stop tokens barred, for the first min_tokens
  std::vector<int32_t> mask{};        // for the next token; empty until it is given
  bool uses_prefix_cache = true;

  // A run lasts from admission to preemption or the end.
  struct Run {
    bool active = false;
    std::vector<int> pages;
    int read = 0;         // tokens whose KV the steps launched so far will have written
    int pending = 0;      // tokens that those steps sample, and that the host has yet to receive
    int pending_row = 0;  // of the last of them
    int borrowed = 0;     // tokens that came from the prefix cache
    bool publishes = false;
    int published = 0;  // pages
    PagePool::Prefix prefix = PagePool::kEmptyPrefix;
    std::vector<float> prompt_logprobs;
    std::vector<TopLogprobs> prompt_top_logprobs;
  } run{};
  int runs_ended = 0;
  int reported = 0;  // tokens whose experts have been handed out

  int length() const { return static_cast<int>(tokens.size()); }
  int slot(int position) const {
    return run.pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
  }

  // The first position whose logits are needed.
  int first_output() const {
    if (!params.prompt_logprobs || length() > prompt_tokens) return length() - 1;
    return min(max(params.prompt_logprobs_start, 1), prompt_tokens) - 1;
  }
};

// Positions [begin, end) of a sequence. The last `rows` of them, always at least one, get logits.
struct Chunk {
  std::shared_ptr<Sequence> sequence;
  int run;
  int begin, end;
  int first_row, rows;
  int fed_row;   // if not negative, the one token is what this row of the step before samples
  bool samples;  // its last row draws the next token

  int tokens() const { return end - begin; }

  // The sequence was preempted or ended after this was planned, so the results are not wanted.
  bool stale() const { return run != sequence->runs_ended; }
};

}  // namespace expertly
