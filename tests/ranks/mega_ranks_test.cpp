// The layer with dispatch and combine inside mega's kernel, which must give the bits of one rank. The ranks
// share one GPU, each with its own mailbox, stream and part of the SMs.
#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <map>
#include <random>

#include "expertly/moe.h"
#include "moe/block.h"
#include "support/file_ranks.h"
#include "support/thread_ranks.h"

namespace expertly::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Bits = std::vector<uint16_t>;

constexpr Device kGpu{0};
constexpr int kExperts = 19;
constexpr int kHidden = 384;
constexpr int kMaxTokens = 700;

MoeSpec usual() {
  return {.num_experts = kExperts,
          .hidden_size = kHidden,
          .intermediate_size = 160,
          .routing = {.top_k = 4},
          .expert_bias = true,
          .shared_size = 256,
          .shared_gate = true};
}

MoeSpec latent() {
  return {.num_experts = kExperts,
          .hidden_size = kHidden,
          .intermediate_size = 128,
          .routing = {.top_k = 3},
          .activation = Activation::situ(4, 25),
          .shared_size = 128,
          .latent_size = 256,
          .latent_norm_eps = 1e-5F};
}

MoeSpec weighed() {
  return {.num_experts = kExperts,
          .hidden_size = kHidden,
          .intermediate_size = 128,
          .routing = {.top_k = 2, .weight_on_input = true},
          .shared_size = 128};
}

// A layer's random weights.
class Layer {
 public:
  Layer(const Layer&) = delete;  // its tensors point into it
  Layer(MoeSpec spec, Format format) : spec_(spec), format_(format) {
    spec.fp8_activations = false;  // the tensors are the same
    const FormatChooser formats({}, {});
    Layout layout(formats, cpu_backend());
    const MoeBlock block(layout, "", spec, {});
    std::mt19937 generator(1);
    for (const Slot& slot : layout.table().slots()) {
      const auto add = [&](const std::string& name, const Shape& shape, float spread) {
        std::vector<float>& values = values_[name];
        values.resize(shape.front() * (shape.size() > 1 ? shape.back() : 1));
        for (float& value : values) value = std::uniform_real_distribution(-spread, spread)(generator);
        tensors_.push_back({name, {values.data(), DType::f32, shape}});
      };
      add(slot.tensor_name(kCodes), {slot.weights.rows, slot.weights.cols},
          std::sqrt(3.0F / static_cast<float>(slot.weights.cols)));
      if (slot.weights.bias) add(slot.tensor_name(kBias), {slot.weights.rows}, 0.2F);
    }
  }

  Moe load(const std::shared_ptr<Collective>& collective = {}, int own_tokens = 0) const {
    Moe moe = create_moe(spec_, {.weight_format = format_,
                                 .backend = collective ? "mega" : "hopper",
                                 .collective = collective,
                                 .own_tokens = own_tokens});
    moe.load_weights(tensors_);
    return moe;
  }

 private:
  MoeSpec spec_;
  Format format_;
  std::map<std::string, std::vector<float>> values_;
  std::vector<NamedTensor> tensors_;
};

// A layer with buffers and a stream. Its input is a run of one long sequence of random tokens.
class Caller {
 public:
  Caller(Moe layer, int most_tokens)
      : moe(std::move(layer)),
        x_(kGpu, sizeof(bf16) * most_tokens * kHidden),
        y_(kGpu, x_.size()),
        scratch_(kGpu, moe.scratch_bytes(most_tokens)) {}

  void fill(int first, int tokens) const {
    std::vector<bf16> values(size_t{1} * tokens * kHidden);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = bf16(static_cast<float>(mix_bits(i + size_t{1} * first * kHidden) % 255) / 64 - 2);
    runtime_.copy(x_.data(), values.data(), values.size() * sizeof(bf16), stream_.get());
    runtime_.zero(y_.data(), y_.size(), stream_.get());
  }

  void launch(int tokens) const { moe.forward(rows(x_, tokens), rows(y_, tokens), workspace(tokens)); }

  Bits experts(const Tensor& ids, const Tensor& weights) const {
    const auto tokens = static_cast<int>(ids.shape.front());
    fill(0, tokens);
    moe.experts(rows(x_, tokens), ids, weights, rows(y_, tokens), workspace(tokens));
    return result(tokens);
  }

  std::function<void()> capture(int tokens, int launches) const {
    return runtime_.capture(stream_.get(), [&] {
      for (int i = 0; i < launches; ++i) launch(tokens);
    });
  }

  Bits result(int tokens) const {
    Bits bits(size_t{1} * tokens * kHidden);
    runtime_.synchronize(stream_.get());
    runtime_.copy(bits.data(), y_.data(), bits.size() * sizeof(bf16), stream_.get());
    runtime_.synchronize(stream_.get());
    return bits;
  }

  Bits operator()(int first, int tokens) const {
    fill(first, tokens);
    launch(tokens);
    return result(tokens);
  }

  Moe moe;

 private:
  static Tensor rows(const Memory& memory, int tokens) {
    return {tokens > 0 ? memory.data() : nullptr, DType::bf16, {tokens, kHidden}, kGpu};
  }

  // It ends where its memory does, so that a kernel faults if it takes more.
  Workspace workspace(int tokens) const {
    const size_t bytes = moe.scratch_bytes(tokens);
    return {scratch_.data() + scratch_.size() - bytes, bytes, stream_.get()};
  }

  const Runtime& runtime_ = Runtime::of(kGpu);
  Handle stream_ = runtime_.create_stream();
  Memory x_, y_, scratch_;
};

bool is_part_of(const Bits& part, const Bits& whole, int first_token) {
  return std::equal(part.begin(), part.end(), whole.begin() + int64_t{first_token} * kHidden);
}

class MegaRanks : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (const std::string reason = why_no_gpu(0); !reason.empty()) GTEST_SKIP() << reason;
    if (!is_hopper(kGpu)) GTEST_SKIP() << "the GPU is not a Hopper";
    entered_ = Runtime::of(kGpu).enter();
  }

  static int size() { return GetParam(); }

  // Taking or freeing memory waits for the whole GPU, so no rank may do it while another's kernel waits for
  // it.
  template <class Work>
  static auto on_layers(const Layer& layer, int own_tokens, int most_tokens, const Work& work,
                        double peer_timeout = 5) {
    return on_ranks(size(), kGpu, [&](const std::shared_ptr<Collective>& collective) {
      collective->peer_timeout = peer_timeout;
      const Ranks ranks(collective, kGpu, mega_backend());
      const Caller caller(layer.load(collective, own_tokens), most_tokens);
      ranks.all_min(0);
      auto result = work(caller, ranks);
      ranks.all_min(0);
      return result;
    });
  }

  static void expect_one_ranks_bits(const Layer& layer) {
    const Bits expected = Caller(layer.load(), size() * kMaxTokens)(0, size() * kMaxTokens);
    const auto wrong =
        on_layers(layer, kMaxTokens, kMaxTokens, [&](const Caller& caller, const Ranks& ranks) {
          const int rank = ranks.rank();
          std::vector<int> loads;
          for (const int tokens :
               {1, rank == 0 ? 5 : 0, kMaxTokens, 0, rank % 2 == 1 ? 300 + rank : rank, 17}) {
            if (!is_part_of(caller(rank * kMaxTokens, tokens), expected, rank * kMaxTokens))
              loads.push_back(tokens);
          }
          return loads;
        });
    EXPECT_THAT(wrong, Each(::testing::IsEmpty()));
  }

 private:
  Handle entered_;
};

TEST_P(MegaRanks, OwnTokensGetOneRanksBitsInEveryFormat) {
  for (const Format format :
       {Format::bf16, Format::fp8, Format::fp8_channel, Format::nvfp4, Format::mxfp4, Format::int4}) {
    SCOPED_TRACE(name_of(format));
    ASSERT_NO_FATAL_FAILURE(expect_one_ranks_bits({usual(), format}));
  }
  MoeSpec fp8_tokens = usual();
  fp8_tokens.fp8_activations = true;
  expect_one_ranks_bits({fp8_tokens, Format::mxfp4});
}

TEST_P(MegaRanks, OwnTokensGetOneRanksBitsInEveryKindOfBlock) {
  const MoeSpec bare{kExperts, kHidden, 96, {.top_k = 1}, Activation::relu2()};
  for (const MoeSpec& spec : {latent(), weighed(), bare}) {
    for (const Format format : {Format::bf16, Format::fp8}) {
      SCOPED_TRACE(fmt::format("top {} in {}", spec.routing.top_k, name_of(format)));
      expect_one_ranks_bits({spec, format});
    }
  }
}

// Rows that take several turns to fetch, and that end inside a tile and inside a block of scales.
TEST_P(MegaRanks, WideAndRaggedRowsArriveWhole) {
  const MoeSpec wide{.num_experts = 8,
                     .hidden_size = kHidden,
                     .intermediate_size = 64,
                     .routing = {.top_k = 2},
                     .latent_size = 4400};
  for (const Format format : {Format::bf16, Format::fp8}) expect_one_ranks_bits({wide, format});
}

TEST_P(MegaRanks, IdsOutOfRangeAddNothingAndRepeatedOnesCount) {
  const Layer layer(usual(), Format::bf16);
  const std::vector<int> ids = {18, -1, 0, kExperts, -1, -1, INT32_MAX, INT32_MIN, 7, 7, 7, 7};
  const std::vector<float> weights(ids.size(), 0.5F);
  const Memory id_memory(kGpu, ids.size() * sizeof(int)), weight_memory(kGpu, id_memory.size());
  Runtime::of(kGpu).copy(id_memory.data(), ids.data(), ids.size() * sizeof(int), nullptr);
  Runtime::of(kGpu).copy(weight_memory.data(), weights.data(), ids.size() * sizeof(float), nullptr);
  Runtime::of(kGpu).synchronize(nullptr);
  const auto run = [&](const Caller& caller) {
    return caller.experts({id_memory.data(), DType::i32, {3, 4}, kGpu},
                          {weight_memory.data(), DType::f32, {3, 4}, kGpu});
  };
  const Bits expected = run(Caller(layer.load(), 3));
  ASSERT_NE(expected, Bits(expected.size()));
  const auto results =
      on_layers(layer, 3, 3, [&](const Caller& caller, const Ranks&) { return run(caller); });
  EXPECT_THAT(results, Each(expected));
}

TEST_P(MegaRanks, TheSameTokensGetOneRanksBitsOnEveryRank) {
  constexpr int kTwoRounds = 8192 + 37;
  for (const Layer& layer :
       {Layer(usual(), Format::fp8), Layer(latent(), Format::bf16), Layer(weighed(), Format::fp8)}) {
    const Bits expected = Caller(layer.load(), kTwoRounds)(0, kTwoRounds);
    const auto wrong = on_layers(layer, 0, kTwoRounds, [&](const Caller& caller, const Ranks&) {
      int count = 0;
      for (const int tokens : {1, 3, 0, 64, kTwoRounds}) count += !is_part_of(caller(0, tokens), expected, 0);
      return count;
    });
    EXPECT_THAT(wrong, Each(0));
  }
}

TEST_P(MegaRanks, AGraphHoldsCallsThatFollowEachOtherClosely) {
  constexpr int kTokens = 9, kReplays = 40;
  const Layer layer(usual(), Format::fp8);
  const Bits expected = Caller(layer.load(), kTokens + kReplays + size())(0, kTokens + kReplays + size());
  const auto wrong = on_layers(layer, kTokens, kTokens, [&](const Caller& caller, const Ranks& ranks) {
    const int tokens = kTokens - ranks.rank();
    const std::function<void()> graph = caller.capture(tokens, 3);
    ranks.all_min(0);
    int count = 0;
    for (int first = ranks.rank(); first < ranks.rank() + kReplays; ++first) {
      caller.fill(first, tokens);
      graph();
      count += !is_part_of(caller.result(tokens), expected, first);
    }
    ranks.all_min(0);
    return count;
  });
  EXPECT_THAT(wrong, Each(0));
}

// The last rank comes only after the others have given up. It must not take their silence for results.
TEST_P(MegaRanks, AMissingPeerEndsInAnErrorOnEveryRank) {
  const Layer layer(usual(), Format::bf16);
  const Bits expected = Caller(layer.load(), 4)(0, 4);
  const auto work = [&](const Caller& caller, const Ranks& ranks) {
    EXPECT_EQ(caller(0, 4), expected);
    EXPECT_EQ(caller.moe.failure(), "");
    const bool late = ranks.rank() == size() - 1;
    if (late) ranks.all_min(0);
    EXPECT_THAT(caller(0, 4), Each(0xFFFF));  // NaN
    if (!late) ranks.all_min(0);
    const std::string reason =
        late ? "in vain" : fmt::format("waited 0.5 s in vain for rank {},", size() - 1);
    EXPECT_THAT(caller.moe.failure(), HasSubstr(reason));
    EXPECT_THAT([&] { caller(0, 4); }, ThrowsMessage<Error>(HasSubstr(reason)));
    return 0;
  };
  for (const int own_tokens : {4, 0}) on_layers(layer, own_tokens, 4, work, 0.5);
  EXPECT_EQ(Caller(layer.load(), 4)(0, 4), expected);  // the GPU is still usable
}

// As after a call that failed on one rank alone. The layers share their mailboxes.
TEST_P(MegaRanks, RanksInDifferentLayersFailRatherThanUseEachOthersExperts) {
  const Layer layer(usual(), Format::bf16);
  const Bits expected = Caller(layer.load(), 4)(0, 4);
  on_ranks(size(), kGpu, [&](const std::shared_ptr<Collective>& collective) {
    collective->peer_timeout = 0.5;
    const Ranks ranks(collective, kGpu, mega_backend());
    const Caller first(layer.load(collective, 4), 4), second(layer.load(collective, 4), 4);
    ranks.all_min(0);
    for (const Caller* caller : {&first, &second, &second, &first}) EXPECT_EQ((*caller)(0, 4), expected);
    EXPECT_THAT((ranks.rank() == 0 ? first : second)(0, 4), Each(0xFFFF));
    EXPECT_THAT(first.moe.failure(), HasSubstr("in another call"));
    return ranks.all_min(0);
  });
}

TEST_P(MegaRanks, RefusesMoreTokensThanItHasRoomForAndRanksThatDisagree) {
  const Layer layer(usual(), Format::bf16);
  on_layers(layer, 4, 5, [](const Caller& caller, const Ranks&) {
    EXPECT_THAT([&] { caller(0, 5); },
                ThrowsMessage<Error>(HasSubstr("x has 5 tokens, and own_tokens is 4")));
    return 0;
  });
  on_ranks(size(), kGpu, [&](const std::shared_ptr<Collective>& collective) {
    EXPECT_THAT([&] { layer.load(collective, collective->rank == 1 ? 0 : 4); },
                ThrowsMessage<Error>(HasSubstr("another backend, width, top_k or own_tokens")));
    return 0;
  });
}

INSTANTIATE_TEST_SUITE_P(, MegaRanks, ::testing::Values(2, 4, 8), ::testing::PrintToStringParamName());

// This test starts itself again as the second rank. The two reach each other by CUDA IPC, and take turns on
// the GPU.
using MegaProcesses = MegaRanks;

TEST_F(MegaProcesses, GetOneRanksBitsAndOutliveEachOther) {
  constexpr const char* kFolder = "EXPERTLY_TEST_RANKS";
  const char* given = std::getenv(kFolder);
  const int rank = given ? 1 : 0;
  const std::string folder =
      given ? given : fmt::format("{}expertly_peers_{}", ::testing::TempDir(), getpid());
  pid_t child = 0;
  if (rank == 0) {
    std::filesystem::create_directories(folder);
    std::vector<std::string> words = {"env",
                                      "-u",
                                      "GTEST_TOTAL_SHARDS",
                                      "-u",
                                      "GTEST_SHARD_INDEX",
                                      fmt::format("{}={}", kFolder, folder),
                                      std::filesystem::read_symlink("/proc/self/exe"),
                                      "--gtest_filter=MegaProcesses.*",
                                      "--gtest_brief=1"};
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    ASSERT_EQ(posix_spawnp(&child, "env", nullptr, nullptr, arguments.data(), environ), 0);
  }

  const Layer layer(usual(), Format::fp8);
  const Bits expected = Caller(layer.load(), 200)(0, 200);
  const auto collective = std::make_shared<FileCollective>(folder, rank, 2, kGpu);
  collective->peer_timeout = 3;
  const Caller caller(layer.load(collective, 100), 100);
  Ranks(collective, kGpu, mega_backend()).all_min(0);
  for (const int tokens : {100, rank, 7})
    EXPECT_TRUE(is_part_of(caller(100 * rank, tokens), expected, 100 * rank)) << tokens;
  if (rank > 0) return;
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  std::filesystem::remove_all(folder);

  EXPECT_THAT(caller(0, 100), Each(0xFFFF));
  EXPECT_THAT(caller.moe.failure(), HasSubstr("in vain for rank 1"));
  EXPECT_EQ(Caller(layer.load(), 200)(0, 200), expected);
}

TEST(OwnTokens, NeedMega) {
  on_ranks(2, {}, [](const std::shared_ptr<Collective>& collective) {
    EXPECT_THAT([&] { create_moe(usual(), {.device = "cpu", .collective = collective, .own_tokens = 4}); },
                ThrowsMessage<Error>(HasSubstr("the cpu backend cannot run with own_tokens")));
    return 0;
  });
}

TEST(Peers, FindEachExpertWhereItsRankHoldsIt) {
  for (int size = 1; size <= kMaxPeers; ++size) {
    for (int experts = size; experts <= Routing::kMaxExperts; experts += 7) {
      const Peers peers{.size = size, .experts = experts};
      for (int expert = 0; expert < experts; ++expert) {
        const int holder = peers.holder_of(expert);
        const Share share = Share::of(experts, 1, holder, size);
        ASSERT_TRUE(holder < size && expert >= share.first && expert < share.first + share.count);
        ASSERT_EQ(peers.first_expert(holder), share.first);
      }
    }
  }
}

}  // namespace
}  // namespace expertly::testing
