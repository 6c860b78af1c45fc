// Keeps two steps under way, so that the device never waits for the host, and turns their results into
// events. It knows the model only as an Executor.
#pragma once

#include <deque>
#include <mutex>

#include "engine/attention_groups.h"
#include "engine/expert_log.h"
#include "engine/group_texts.h"
#include "engine/sample_rules.h"
#include "engine/scheduler.h"

namespace expertly {

struct StepResults {
  SampledRows rows;
  const int* kept_drafts;   // [chunks], for those that have drafts
  const int* cache_slots;   // [tokens], in group 0
  const uint16_t* experts;  // [tokens, MoE layers, top_k]
};

// Runs steps in order. At most two are launched and not yet waited for.
class Executor {
 public:
  virtual ~Executor() = default;

  // Takes what it needs from the chunks before it returns. The function waits for the step; its results
  // last until the next launch but one. `shapes` has every attention group's step; without it, all are alike.
  virtual std::function<StepResults()> launch(std::span<const Chunk> chunks,
                                              std::span<const StepShape> shapes) = 0;
};

// The host's part in drafting.
struct Drafting {
  std::optional<int> count{};  // for each sequence; without it, a step has as many as pay by these costs
  StepCosts costs{};
  bool from_groups = false;  // requests with one prompt get hints from each other's texts
};

// Threads may share it. The calls are those of LLM.
class Pipeline {
 public:
  Pipeline(Executor& executor, const CacheLayout& cache, const Limits& limits, ExpertLog experts,
           const Drafting& drafting, const Ranks& ranks = {})
      : executor_(executor),
        limits_(limits),
        scheduler_(cache, limits),
        experts_(std::move(experts)),
        draft_tokens_(drafting.count),
        policy_(limits.drafts, drafting.costs) {
    if (drafting.from_groups) groups_.emplace();
    if (ranks.groups() > 1) attention_.emplace(ranks, own_stats());
  }

  int64_t submit(Sequence sequence);
  void allow_tokens(int64_t request, std::vector<int32_t> mask);
  void defer_masks(int64_t request, int tokens);
  void cancel(int64_t request);
  void set_draft_tokens(std::optional<int> count);
  std::vector<Generated> step(int64_t weight_version);

  std::vector<Generated> pause(Pause mode, int64_t weight_version);
  void resume();
  bool paused() const;
  bool busy() const;
  bool stalled() const;

  void flush_cache();

  // Before the weights change, or the KV is lost: leaves the device idle and the prefix cache empty.
  // Throws, naming the action, if requests could still run.
  void quiesce(const char* action, bool keeps_kv);

  // Reads the tokens with no other request about, and calls back as each step ends. The steps have the given
  // sizes, of which the last repeats.
  void read_alone(const char* action, const std::vector<int>& tokens, std::span<const int> step_tokens,
                  const std::function<void(const Chunk&, const StepResults&)>& done);

  EngineStats stats() const;
  std::vector<int64_t> expert_load(bool reset);

 private:
  struct InFlightStep {
    std::vector<Chunk> chunks;
    std::function<StepResults()> wait;
    int64_t weight_version;
  };
  using Lock = std::unique_lock<std::mutex>;

  int choose_drafts() const;
  std::vector<Chunk> plan();
  void launch(std::vector<Chunk> chunks, int64_t weight_version);
  std::vector<Generated> meet(std::span<const Chunk> chunks, std::vector<Generated> events);
  void collect(Lock& lock, std::vector<Generated>& events);
  std::vector<Generated> collect_all(Lock& lock);
  void log_experts(std::span<const Chunk> chunks, const StepResults& results);
  void receive(const Chunk& chunk, int kept_drafts, const SampledRows& rows, std::vector<Generated>& events);
  Generated take_token(Sequence& sequence, const SampledRows& rows, int row);
  void fail_request(Sequence& sequence, int length, float logprob, std::vector<Generated>& events);
  void drop_everything();
  void flush();
  bool has_requests() const { return attention_ ? attention_->busy() : scheduler_.busy(); }
  EngineStats own_stats() const;

  Executor& executor_;
  Limits limits_;
  std::mutex stepping_;       // taken first, by whoever launches or collects steps
  mutable std::mutex state_;  // guards the rest, and is let go while waiting for the device
  Scheduler scheduler_;
  ExpertLog experts_;
  std::optional<int> draft_tokens_;
  DraftPolicy policy_;
  std::optional<GroupTexts> groups_;
  std::optional<AttentionGroups> attention_;  // if there are several
  std::deque<InFlightStep> in_flight_;
  EngineStats totals_;
  int64_t next_id_ = 0;
  bool paused_ = false, stalled_ = true;
};

}  // namespace expertly
