// The outputs of requests that share a prompt, such as the samples of an RL group, for each other's drafts.
#pragma once

#include <memory>
#include <unordered_map>

#include "engine/sequence.h"

namespace expertly {

// A group's texts last until its last request ends, so the long samples still have the finished ones. As in
// the prefix cache, only requests with the same salt share anything.
class GroupTexts {
 public:
  // Once the groups hold `capacity` tokens in all, they take no more until some have ended.
  explicit GroupTexts(size_t capacity = size_t{1} << 20) : room_(std::make_shared<size_t>(capacity)) {}

  void join(Sequence& sequence);

  // Takes the sequence's new tokens, and notes whether it repeats.
  static void extend(Sequence& sequence);

  // A few passages of the others' texts, each around a match of the sequence's end. The host is a step behind
  // the device, which therefore makes the last choice.
  static std::vector<int> hint(const Sequence& sequence);

 private:
  std::shared_ptr<size_t> room_;
  std::unordered_map<uint64_t, std::weak_ptr<TextGroup>> groups_;  // by the hash of a prompt and its salt
  size_t next_sweep_ = 0;
};

}  // namespace expertly
