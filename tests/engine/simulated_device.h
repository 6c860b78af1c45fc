// Runs the simulated model as a GPU would run a real one: from the step's inputs alone, between the engine's
// own first and last jobs, and some time after the launch.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <map>

#include "core/team.h"
#include "engine/pipeline.h"
#include "engine/simulated_model.h"
#include "engine/step_inputs.h"
#include "ops/draft_jobs.h"

namespace expertly::simulated {

// It works on a thread of its own, or else as late as it can.
class Device final : public Executor {
 public:
  Device(const Model& model, const Limits& limits, std::launch policy)
      : model_(model),
        layout_(model.caches()),
        limits_(limits),
        policy_(policy),
        groups_(static_cast<int>(layout_.groups().size())),
        state_memory_(carved_size<StepState>(limits, groups_)),
        state_([&] {
          Carver memory(state_memory_.data());
          return StepState(memory, limits, groups_);
        }()),
        history_(size_t{1} * layout_.pages_of(0, limits) * kPageTokens) {
    for (const CacheLayout::Placement& place : layout_.places())
      arrays_[{place.pool, place.array}].resize(size_t{1} * layout_.pages_of(place.pool, limits) *
                                                kPageTokens);
    for (Half& half : halves_) {
      half.inputs.resize(StepInputs::max_bytes(limits, groups_, kVocab));
      half.samples.resize(limits.step_tokens);
      half.experts.resize(limits.step_tokens);
      half.kept.resize(limits.step_tokens);
      half.slots.resize(limits.step_tokens);
    }
  }

  std::function<StepResults()> launch(std::span<const Chunk> chunks,
                                      std::span<const StepShape> /*shapes*/) override {
    if (std::exchange(fails_next, false)) throw std::runtime_error("the device failed");
    EXPECT_LE(++unfinished_, 2);
    overlapped += unfinished_ == 2;
    const StepShape shape = StepShape::of(chunks, limits_);
    EXPECT_LE(shape.tokens, limits_.step_tokens);
    EXPECT_LE(shape.verifying * (shape.drafts + 1), limits_.verified_tokens());
    EXPECT_LE(shape.sequences, limits_.sequences);
    check_pages(chunks);
    check_states(chunks);
    for (const Chunk& chunk : chunks) tokens_read += chunk.tokens;

    Half& half = halves_[launches_++ % 2];
    Carver memory(half.inputs.data());
    const StepInputs inputs(memory, shape, groups_);
    EXPECT_LE(inputs.write(chunks, shape, 0), half.inputs.data() + half.inputs.size());
    const auto work = [=, this, &half, before = last_, weights = version]() mutable {
      if (before.valid()) std::exchange(before, {}).wait();
      run(inputs, shape, weights, half);
    };
    last_ = std::async(policy_, work);
    return [=, this, &half, done = last_] {
      done.wait();
      --unfinished_;
      return StepResults{{half.samples.data(), inputs.rules, kVocab},
                         half.kept.data(),
                         half.slots.data(),
                         half.experts.data()};
    };
  }

  void lose_cache() {
    for (auto& [place, array] : arrays_) std::ranges::fill(array, kNan);
  }

  int64_t version = 0;
  bool fails_next = false;
  int64_t tokens_read = 0, overlapped = 0;

 private:
  struct Half {
    std::vector<std::byte> inputs;
    std::vector<Sample> samples;
    std::vector<uint16_t> experts;
    std::vector<int> kept, slots;
  };

  // A GPU runs a step's sequences at once, and this device one by one, which would hide their races. So
  // chunks may share a page only in the same role, and only the first of them may write it, in a prefill that
  // is not fused.
  void check_pages(std::span<const Chunk> chunks) const {
    struct Use {
      int group, index;
      bool shareable;
    };
    std::map<std::pair<int, int>, Use> uses;
    for (const Chunk& chunk : chunks) {
      for (int group = 0; group < groups_; ++group) {
        const auto [window, pool] = layout_.groups()[group];
        const int first = window > 0 ? max(chunk.begin + 1 - window, 0) / kPageTokens : 0;
        for (int index = first; index < ceil_div(chunk.end, kPageTokens); ++index) {
          const int page = chunk.sequence->run.cache.tables[group].pages.at(index);
          EXPECT_TRUE(page > 0 && page < layout_.pages_of(pool, limits_));
          const bool writes = index >= chunk.begin / kPageTokens;
          const bool shareable = !writes || (!chunk.decodes() && chunk.tokens > 1);
          const auto [use, is_first] = uses.try_emplace({pool, page}, Use{group, index, shareable});
          EXPECT_TRUE(is_first || (!writes && use->second.shareable && use->second.group == group &&
                                   use->second.index == index));
        }
      }
    }
  }

  // No state that one chunk may write is touched by another.
  void check_states(std::span<const Chunk> chunks) const {
    std::map<int, int> writers;
    for (const Chunk& chunk : chunks) {
      if (model_.has_state) ++writers[chunk.state.to];
      if (chunk.state.snapshot_at > chunk.begin) ++writers[chunk.state.snapshot];
    }
    for (const auto& [page, count] : writers)
      EXPECT_TRUE(page > 0 && page <= limits_.state_pages && count == 1);
    for (const Chunk& chunk : chunks)
      EXPECT_TRUE(chunk.state.from == chunk.state.to || !writers.contains(chunk.state.from));
  }

  template <class Work>
  static void run_job(const Work& work) {
    for (int64_t task = 0; task < work.tasks(); ++task) work(SoloTeam{}, task);
  }

  std::vector<uint64_t>& array_of(size_t cache) {
    const CacheLayout::Placement& place = layout_.places()[cache];
    return arrays_.at({place.pool, place.array});
  }

  static int slot_of(const int* table, int position) {
    return table[position / kPageTokens] * kPageTokens + position % kPageTokens;
  }

  void attend(size_t layer, const Batch& batch, const int* ids, int64_t weights,
              std::vector<uint64_t>& contexts) {
    std::vector<uint64_t>& cache = array_of(layer);
    const int window = model_.windows[layer];
    for (int s = 0; s < batch.sequences; ++s) {
      const int* table = batch.pages + batch.page_starts[s];
      uint64_t seen = 0;
      for (int t = batch.token_starts[s]; t < batch.token_starts[s + 1]; ++t) {
        const int position = batch.positions[t];
        if (window > 0 || t == batch.token_starts[s]) {
          seen = 0;
          for (int at = window > 0 ? max(position + 1 - window, 0) : 0; at < position; ++at)
            seen = plus(seen, cache[slot_of(table, at)]);
        }
        cache[batch.cache_slots[t]] = next_entry(seen, ids[t], weights, layer);
        seen = plus(seen, cache[batch.cache_slots[t]]);
        contexts[t] = plus(contexts[t], seen);
      }
      for (int t = batch.token_starts[s]; t < batch.token_starts[s + 1] && seen == kNan; ++t)
        cache[batch.cache_slots[t]] = kNan;
    }
  }

  // The state after each token. Which of them last is known only once the drafts have been judged.
  std::vector<uint64_t> recur(std::span<const StepSequence> sequences, const int* ids, int tokens,
                              int64_t weights) {
    std::vector<uint64_t> states(tokens);
    for (const StepSequence& own : model_.has_state ? sequences : sequences.first(0)) {
      uint64_t state =
          own.state.from == StateSlots::kZero ? 0 : array_of(model_.windows.size())[own.state.from];
      for (int t = own.first_token; t < own.first_token + own.tokens; ++t)
        states[t] = state = next_entry(state, ids[t], weights, model_.windows.size());
    }
    return states;
  }

  void keep_state(const StepSequence& own, const std::vector<uint64_t>& states) {
    std::vector<uint64_t>& pages = array_of(model_.windows.size());
    pages[own.state.to] = states[own.first_token + max(own.kept, 1) - 1];
    if (const int tokens = own.state.snapshot_at - own.begin; tokens > 0 && tokens <= own.kept)
      pages[own.state.snapshot] = states[own.first_token + tokens - 1];
  }

  // Right for a while, and then wrong.
  void draft(const Drafts& drafts, const StepSequence& own, const int* table, uint64_t seed,
             int64_t weights) {
    Reference model(model_);
    for (int at = 0; at < own.begin; ++at) model.read(history_[slot_of(table, at)], weights);
    for (int i = 1; i <= drafts.each; ++i) {
      model.read(drafts.id(own, i - 1), weights);
      const bool wrong = mix_bits(++guesses_) % 4 == 0;
      drafts.put(own, i, (token_of(model.context(), model.ids(), seed, {}) + wrong) % kPoison);
    }
  }

  void run(const StepInputs& in, const StepShape& shape, int64_t weights, Half& half) {
    const std::span sequences(in.sequences, shape.sequences);
    run_job(state_.begin(in, shape, history_.data()));
    const Drafts drafts{shape.verifying, shape.drafts,       in.sequences,
                        in.token_ids,    state_.cache_slots, history_.data()};
    for (const StepSequence& own : sequences.first(shape.verifying)) {
      if (own.begin < own.limit)
        draft(drafts, own, in.words + in.page_starts[own.table], in.rules[own.first_row].seed, weights);
    }
    const std::vector<uint64_t> states = recur(sequences, in.token_ids, shape.tokens, weights);
    std::vector<uint64_t> contexts = states;
    for (size_t layer = 0; layer < model_.windows.size(); ++layer)
      attend(layer, state_.batch(in, shape, layout_.places()[layer].group), in.token_ids, weights, contexts);
    std::ranges::transform(contexts, half.experts.begin(), expert_of);
    std::copy_n(state_.cache_slots, shape.tokens, half.slots.begin());

    for (int row = 0; row < shape.rows; ++row) {
      const SampleRule& rule = in.rules[row];
      const uint64_t context = contexts[in.row_tokens[row]];
      std::optional<uint32_t> mask;
      if (rule.adjustment.mask >= 0) mask = in.words[rule.adjustment.mask];
      int64_t ids = 0;
      for (int at = 0; at < rule.position && rule.given < 0; ++at)
        ids += history_[slot_of(in.words + rule.adjustment.pages, at)];
      const int token = state_.sampled[row] =
          rule.given >= 0 ? rule.given : token_of(context, ids, rule.seed, mask);
      half.samples[rule.place] = {token, context == kNan ? NAN : logprob_of(context, token)};
    }

    run_job(state_.accept(in, shape, half.kept.data()));
    for (const StepSequence& own : sequences) {
      if (model_.has_state) keep_state(own, states);
    }
  }

  const Model& model_;
  CacheLayout layout_;
  Limits limits_;
  std::launch policy_;
  int groups_;
  std::vector<std::byte> state_memory_;
  StepState state_;
  std::vector<int> history_;
  std::map<std::pair<int, int>, std::vector<uint64_t>> arrays_;  // by pool and index
  Half halves_[2];
  int launches_ = 0;
  uint64_t guesses_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::shared_future<void> last_;
};

}  // namespace expertly::simulated
