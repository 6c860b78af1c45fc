#include "engine/request.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "core/check.h"

namespace expertly {
namespace {

void check_token(const char* name, int token, int vocab) {
  EX_CHECK(token >= 0 && token < vocab, "{} {} is out of range: the vocabulary has {} tokens", name, token,
           vocab);
}

// In the form of Adjustment::bad_words.
std::vector<int> flatten_bad_words(const std::vector<std::vector<int>>& words, int vocab) {
  std::vector<int> tokens;
  for (const std::vector<int>& word : words) {
    for (const int token : word) {
      check_token("bad_words token", token, vocab);
      tokens.push_back(token);
    }
    tokens.back() = ~tokens.back();
  }
  return tokens;
}

std::vector<int32_t> mask_of(const std::vector<int>& allowed, int vocab) {
  std::vector<int32_t> mask(ceil_div(vocab, 32));
  for (const int token : allowed) {
    check_token("allowed_token_ids token", token, vocab);
    mask[token / 32] |= static_cast<int32_t>(1U << token % 32);
  }
  return mask;
}

// A mask outranks the options that bar tokens, so one that they contradict outright would cancel them.
void require_a_first_token(const Sequence& sequence, const std::vector<int>& allowed) {
  std::set<int> barred;
  for (const auto& [token, bias] :
       sequence.params.min_tokens > 0 ? sequence.early_bias : sequence.params.logit_bias) {
    if (bias == -INFINITY) barred.insert(token);
  }
  for (const std::vector<int>& word : sequence.params.bad_words) {
    if (word.size() == 1) barred.insert(word.front());
  }
  EX_CHECK(std::ranges::any_of(allowed, [&](int token) { return !barred.contains(token); }),
           "min_tokens, bad_words and logit_bias bar every one of allowed_token_ids");
}

}  // namespace

// A fork would copy a generator, and making a std::random_device runs CPUID, which virtual machines trap.
uint64_t random_seed() {
  uint64_t seed = 0;
  EX_CHECK(getentropy(&seed, sizeof seed) == 0, "cannot draw a random seed: {}", std::strerror(errno));
  return seed;
}

void SamplingParams::validate() const {
  EX_CHECK(max_tokens >= 0, "max_tokens is {}, and must be 0 or more", max_tokens);
  EX_CHECK(min_tokens >= 0 && min_tokens <= max_tokens, "min_tokens is {}, and must be 0 to max_tokens ({})",
           min_tokens, max_tokens);
  EX_CHECK(temperature >= 0 && std::isfinite(temperature), "temperature is {}, and must be 0 or more",
           temperature);
  EX_CHECK(top_p > 0 && top_p <= 1, "top_p is {}, and must be above 0 and at most 1", top_p);
  EX_CHECK(top_k >= -1, "top_k is {}, and must be positive, or 0 for no limit", top_k);
  EX_CHECK(min_p >= 0 && min_p <= 1, "min_p is {}, and must be 0 to 1", min_p);
  EX_CHECK(max_logprobs >= 0 && max_logprobs <= kTopLogprobsLimit, "max_logprobs is {}, and must be 0 to {}",
           max_logprobs, kTopLogprobsLimit);
  for (const auto& [name, count] :
       {std::pair("logprobs", top_logprobs), {"prompt_logprobs", prompt_logprobs.value_or(0)}}) {
    EX_CHECK(count >= 0 && count <= max_logprobs, "{} is {}, and must be 0 to max_logprobs ({})", name, count,
             max_logprobs);
  }
  EX_CHECK(prompt_logprobs_start >= 0, "prompt_logprobs_start is {}, and must be 0 or more",
           prompt_logprobs_start);
  for (const auto& [name, penalty] :
       {std::pair("presence_penalty", presence_penalty), {"frequency_penalty", frequency_penalty}}) {
    EX_CHECK(std::abs(penalty) <= 2, "{} is {}, and must be -2 to 2", name, penalty);
  }
  EX_CHECK(repetition_penalty > 0 && std::isfinite(repetition_penalty),
           "repetition_penalty is {}, and must be above 0", repetition_penalty);
  EX_CHECK(logit_bias.size() <= kMaxBiases, "logit_bias has {} tokens, and may have {}", logit_bias.size(),
           kMaxBiases);
  for (const auto& [token, bias] : logit_bias)
    EX_CHECK(bias < INFINITY, "logit_bias of token {} is {}, and must be finite or -inf", token, bias);
  EX_CHECK(!allowed_token_ids || !allowed_token_ids->empty(), "allowed_token_ids is empty");
  EX_CHECK(!allowed_token_ids || !masked, "allowed_token_ids cannot be combined with another mask");
  size_t bad_word_tokens = 0;
  for (const std::vector<int>& word : bad_words) {
    EX_CHECK(!word.empty(), "bad_words has a word with no tokens");
    bad_word_tokens += word.size();
  }
  EX_CHECK(bad_word_tokens <= kMaxBadWordTokens, "bad_words has {} tokens in all, and may have {}",
           bad_word_tokens, kMaxBadWordTokens);
  EX_CHECK(cache_salt.size() <= kMaxSaltBytes, "cache_salt has {} bytes, and may have {}", cache_salt.size(),
           kMaxSaltBytes);
}

void check_prompt(std::span<const int> prompt, int vocab, int context) {
  EX_CHECK(!prompt.empty(), "the prompt is empty: it needs at least one token");
  for (const int token : prompt) check_token("token id", token, vocab);
  EX_CHECK(std::ssize(prompt) <= context, "the prompt has {} tokens, and the context holds {}", prompt.size(),
           context);
}

Sequence make_sequence(std::vector<int> prompt, const SamplingParams& params, const ModelInfo& model,
                       int context) {
  params.validate();
  for (const auto& [token, bias] : params.logit_bias)
    check_token("logit_bias token", token, model.vocab_size);
  check_prompt(prompt, model.vocab_size, context);
  const int length = static_cast<int>(prompt.size());
  EX_CHECK(length < context || params.max_tokens == 0,
           "the prompt has {} tokens, which fills the context of {} and leaves no room to generate", length,
           context);

  Sequence sequence{.tokens = std::move(prompt),
                    .prompt_tokens = length,
                    .max_length = length + std::max(1, std::min(params.max_tokens, context - length)),
                    .params = params};
  SamplingParams& own = sequence.params;
  if (!own.seed) own.seed = random_seed();
  own.top_logprobs = std::min(own.top_logprobs, model.vocab_size);
  if (own.prompt_logprobs) own.prompt_logprobs = std::min(*own.prompt_logprobs, model.vocab_size);
  if (!own.ignore_eos) std::ranges::copy(model.end_tokens, std::back_inserter(own.stop_token_ids));
  std::ranges::sort(own.stop_token_ids);
  if (own.min_tokens > 0) {
    sequence.early_bias = own.logit_bias;
    for (const int token : own.stop_token_ids) sequence.early_bias[token] = -INFINITY;
    EX_CHECK(sequence.early_bias.size() <= SamplingParams::kMaxBiases,
             "with min_tokens, logit_bias and the stop tokens may name {} tokens in all, and they name {}",
             SamplingParams::kMaxBiases, sequence.early_bias.size());
  }
  sequence.bad_words = flatten_bad_words(own.bad_words, model.vocab_size);
  if (const auto allowed = std::exchange(own.allowed_token_ids, std::nullopt)) {  // the mask is far smaller
    sequence.fixed_mask = mask_of(*allowed, model.vocab_size);
    require_a_first_token(sequence, *allowed);
  }
  return sequence;
}

}  // namespace expertly
