#include "engine/group_texts.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "ops/draft_jobs.h"

namespace expertly {
namespace {

// A Bloom filter of 4-grams. As it fills, ever more seem to repeat, which costs only the choice of how many
// drafts to verify.
class SeenPhrases {
 public:
  explicit SeenPhrases(std::span<const int> prompt) : bits_(max<size_t>(16 * prompt.size(), 1 << 16)) {
    for (size_t end = 1; end <= prompt.size(); ++end) add_end_of(prompt.first(end));
  }

  // Returns whether it was there before.
  bool add_end_of(std::span<const int> text) {
    constexpr size_t kTokens = 4;
    uint64_t hash = 0;
    for (const int token : text.last(min(text.size(), kTokens))) hash = mix_bits(hash + token + 1);
    const bool seen = bits_[hash % bits_.size()];
    bits_[hash % bits_.size()] = true;
    return seen;
  }

 private:
  std::vector<bool> bits_;
};

}  // namespace

// Its index is that of LZ77: the occurrences of a pair of tokens form a chain, from the latest.
struct TextGroup {
  struct Occurrence {
    int text = -1, index = 0;
  };
  struct Entry {
    int token;
    Occurrence earlier;
  };

  std::vector<std::vector<Entry>> texts;
  std::unordered_map<uint64_t, Occurrence> latest;
  SeenPhrases phrases;
  std::shared_ptr<size_t> room;

  TextGroup(std::span<const int> prompt, std::shared_ptr<size_t> shared_room)
      : phrases(prompt), room(std::move(shared_room)) {}
  TextGroup(const TextGroup&) = delete;
  TextGroup& operator=(const TextGroup&) = delete;
  ~TextGroup() {
    for (const auto& text : texts) *room += text.size();
  }
};

namespace {

uint64_t pair_ending_at(const Sequence& sequence, int position) {
  return static_cast<uint64_t>(sequence.tokens[position - 1]) << 32 |
         static_cast<uint32_t>(sequence.tokens[position]);
}

}  // namespace

void GroupTexts::join(Sequence& sequence) {
  if (groups_.size() >= next_sweep_) {
    std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * groups_.size() + 1;
  }
  const std::hash<std::string_view> hash;
  const std::string_view prompt(reinterpret_cast<const char*>(sequence.tokens.data()),
                                sizeof(int) * sequence.tokens.size());
  std::weak_ptr<TextGroup>& known = groups_[hash(prompt) ^ mix_bits(hash(sequence.params.cache_salt))];
  sequence.group = known.lock();
  // A prompt that keeps arriving would keep its group, and all the room, for ever.
  constexpr size_t kMaxTexts = 1024;
  if (!sequence.group || sequence.group->texts.size() == kMaxTexts)
    known = sequence.group = std::make_shared<TextGroup>(sequence.tokens, room_);
  sequence.place_in_group = static_cast<int>(sequence.group->texts.size());
  sequence.group->texts.emplace_back();
  sequence.noted_tokens = sequence.length();
}

void GroupTexts::extend(Sequence& sequence) {
  if (!sequence.group) return;
  TextGroup& group = *sequence.group;
  while (sequence.noted_tokens < sequence.length())
    sequence.repeats = group.phrases.add_end_of(std::span(sequence.tokens).first(++sequence.noted_tokens));
  if (group.texts.size() == 1) return;
  std::vector<TextGroup::Entry>& text = group.texts[sequence.place_in_group];
  for (auto index = static_cast<int>(text.size());
       sequence.prompt_tokens + index < sequence.length() && *group.room > 0; ++index, --*group.room) {
    const int position = sequence.prompt_tokens + index;
    TextGroup::Occurrence& latest = group.latest[pair_ending_at(sequence, position)];
    text.push_back({sequence.tokens[position], std::exchange(latest, {sequence.place_in_group, index})});
  }
}

std::vector<int> GroupTexts::hint(const Sequence& sequence) {
  constexpr int kPassages = 4, kVisits = 32;
  constexpr int kBefore = LookUpDrafts::kMaxMatch, kAfter = Sequence::kMaxHintTokens / kPassages - kBefore;
  if (!sequence.group || sequence.length() == sequence.prompt_tokens) return {};
  const TextGroup& group = *sequence.group;
  const int last = sequence.length() - 1;
  const auto found = group.latest.find(pair_ending_at(sequence, last));
  if (found == group.latest.end()) return {};

  using Passage = std::span<const TextGroup::Entry>;
  std::vector<std::pair<int, Passage>> matches;  // each with its length
  TextGroup::Occurrence place = found->second;
  for (int visits = 0; visits < kVisits && place.text >= 0; ++visits) {
    const Passage text = group.texts[place.text];
    const int first = max(place.index + 1 - kBefore, 0);
    const int end = min(place.index + 1 + kAfter, static_cast<int>(text.size()));
    int length = 0;
    while (length <= min(place.index - first, last) &&
           text[place.index - length].token == sequence.tokens[last - length])
      ++length;
    if (place.text != sequence.place_in_group && end > place.index + 1)
      matches.emplace_back(length, text.subspan(first, end - first));
    place = text[place.index].earlier;
  }

  // The best come last, where the device prefers them.
  std::ranges::stable_sort(matches, {}, &std::pair<int, Passage>::first);
  std::vector<int> hint;
  for (const auto& [length, passage] : std::span(matches).last(min<size_t>(matches.size(), kPassages))) {
    for (const TextGroup::Entry& entry : passage) hint.push_back(entry.token);
  }
  return hint;
}

}  // namespace expertly
