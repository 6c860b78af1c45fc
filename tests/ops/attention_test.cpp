#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

struct Heads {
  int query, kv, key_width, value_column, value_width;

  int entry_width() const { return std::max(key_width, value_column + value_width); }
};

// The last `tokens` positions of a sequence of `length`.
struct Span {
  int length, tokens;
};

constexpr Heads kShapes[] = {{8, 2, 64, 64, 64},    {3, 3, 128, 128, 128}, {20, 1, 24, 24, 24},
                             {2, 1, 256, 256, 256}, {16, 1, 576, 0, 512},  {5, 1, 48, 0, 32}};

class Attention : public BackendTest {
 protected:
  // Scatters the sequences over shuffled pages of a cache whose other entries are NaN.
  AttentionOp prepare(const Heads& heads, const std::vector<Span>& spans) {
    std::vector<int> page_starts = {0};
    for (const Span& span : spans)
      page_starts.push_back(page_starts.back() + ceil_div(span.length, kPageTokens));
    std::vector<int> pages(page_starts.back());
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, generator_);

    std::vector<bf16> stored(pages.size() * kPageTokens * heads.kv * heads.entry_width(), bf16(NAN));
    const KvCache cache{stored.data(), heads.kv, heads.entry_width()};
    std::vector<int> positions;
    std::vector<int> token_starts = {0};
    entries_.assign(spans.size(), {});
    for (size_t s = 0; s < spans.size(); ++s) {
      for (int position = 0; position < spans[s].length; ++position) {
        const int slot =
            pages[page_starts[s] + position / kPageTokens] * kPageTokens + position % kPageTokens;
        for (int head = 0; head < heads.kv; ++head) {
          std::ranges::copy(cast_to<bf16>(entries_[s].emplace_back(random(cache.width))),
                            cache.entry(slot, head));
        }
        if (position >= spans[s].length - spans[s].tokens) positions.push_back(position);
      }
      token_starts.push_back(static_cast<int>(positions.size()));
    }
    queries_ = random(positions.size() * heads.query * heads.key_width);
    return {.batch = {token_starts.back(), static_cast<int>(spans.size()), upload(positions), nullptr,
                      upload(token_starts), upload(page_starts), upload(pages)},
            .cache = {upload(stored), cache.heads, cache.width},
            .heads = heads.query,
            .key_width = heads.key_width,
            .value_column = heads.value_column,
            .value_width = heads.value_width,
            .scale = 2 / std::sqrt(static_cast<float>(heads.key_width)),
            .queries = upload(cast_to<bf16>(queries_)),
            .y = unwritten<bf16>(positions.size() * heads.query * heads.value_width)};
  }

  void check(const Heads& heads, const std::vector<Span>& spans, int window = 0, const Vector& sinks = {}) {
    SCOPED_TRACE(fmt::format("{} heads of {}, {} sequences", heads.query, heads.key_width, spans.size()));
    AttentionOp op = prepare(heads, spans);
    op.window = window;
    op.sinks = sinks.empty() ? nullptr : upload(cast_to<float>(sinks));
    run(op);

    Vector expected;
    int64_t row = 0;
    for (size_t s = 0; s < spans.size(); ++s) {
      for (int i = 0; i < spans[s].tokens * heads.query; ++i, ++row) {
        const int end = spans[s].length - spans[s].tokens + i / heads.query + 1;
        const int head = i % heads.query;
        std::vector<Vector> keys;
        std::vector<Vector> values;
        for (int key = window > 0 ? std::max(end - window, 0) : 0; key < end; ++key) {
          const Vector& entry = entries_[s][key * heads.kv + head / (heads.query / heads.kv)];
          keys.push_back(slice(entry, 0, heads.key_width));
          values.push_back(slice(entry, heads.value_column, heads.value_width));
        }
        append(expected, reference::attend(slice(queries_, row * heads.key_width, heads.key_width), keys,
                                           values, op.scale, sinks.empty() ? -INFINITY : sinks[head]));
      }
    }
    EXPECT_LT(reference::relative_error(read(op.y, expected.size()), expected), 0.005);
  }

  std::vector<std::vector<Vector>> entries_;  // for each sequence, by position and head
  Vector queries_;
};

TEST_P(Attention, MatchesTheReferenceOnPromptsAndChunks) {
  for (const Heads& heads : kShapes) check(heads, {{70, 70}, {1, 1}, {200, 9}, {64, 1}, {129, 2}});
}

TEST_P(Attention, MatchesTheReferenceWhenDecoding) {
  for (const Heads& heads : kShapes) {
    check(heads, {{1, 1}});
    check(heads, {{2200, 1}, {65, 1}, {3, 1}});
  }
  check(kShapes[0], std::vector<Span>(300, {5, 1}));
}

TEST_P(Attention, HonoursWindowsAndSinks) {
  for (const int window : {0, 1, 50, 128}) {
    const Vector sinks = window == 50 ? Vector{} : random(kShapes[0].query, 3);
    check(kShapes[0], {{200, 150}, {30, 1}}, window, sinks);
    check(kShapes[0], {{300, 1}, {30, 1}}, window, sinks);
  }
}

TEST_P(Attention, DecodesToThePromptsBitsWhenBatchInvariant) {
  for (const Heads& heads : kShapes) {
    AttentionOp op = prepare(heads, {{200, 200}});
    op.batch_invariant = true;
    run(op);
    const int64_t width = int64_t{heads.query} * heads.value_width;
    for (const int token : {0, 63, 130, 199}) {
      AttentionOp one = op;
      one.batch.tokens = 1;
      one.batch.positions += token;
      one.batch.token_starts = upload(std::vector{0, 1});
      one.queries += int64_t{token} * heads.query * heads.key_width;
      one.y = unwritten<bf16>(width);
      run(one);
      EXPECT_EQ(read(one.y, width), read(op.y + token * width, width));
    }
  }
}

EX_ON_EVERY_BACKEND(Attention);

}  // namespace
}  // namespace expertly::testing
