#pragma once

#include <map>

#include "core/memory.h"
#include "engine/scheduler.h"
#include "model/decoder.h"

namespace expertly {

// Runs steps on the device. It owns the KV cache, the scratch and the graphs.
class Runner {
 public:
  // Device memory beyond the weights and the cache.
  static size_t work_bytes(const Decoder& decoder, const Limits& limits);

  Runner(Device device, const Decoder& decoder, const Limits& limits, bool batch_invariant);

  // Reads the chunks. Sample i is the next token of chunk i, and means something if that reaches its end.
  std::span<const Sample> step(std::span<const Chunk> chunks);

  // Reads one chunk of at most limits.sequences tokens, and leaves the logits of all of them.
  void score(const Chunk& chunk);

  // Of the last step.
  void copy_logits(int first_row, int rows, float* to) const;
  std::vector<int> copy_experts(int first_token, int tokens) const;  // [tokens, MoE layers, top_k]

  void sleep();
  void wake();
  bool awake() const { return cache_.resident() && work_.resident(); }
  size_t cache_bytes() const { return cache_.size(); }

 private:
  struct Inputs;
  struct Work;

  Pass upload(std::span<const Chunk> chunks, int padding, bool every_token);
  Work work() const;

  const Runtime& runtime_;
  const Decoder& decoder_;
  Limits limits_;
  bool batch_invariant_;
  bool pads_;
  Handle stream_, host_inputs_, samples_;
  std::map<int, std::function<void()>> graphs_;  // by the number of sequences
  Memory cache_, work_;
  const SampleRule* rules_ = nullptr;
  int last_tokens_ = 0;
};

}  // namespace expertly
