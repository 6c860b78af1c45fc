// The whole engine on several ranks, judged by one rank. The parameter is a device, or `mega` on a GPU.
// tests/python has the other families and formats.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <random>
#include <set>

#include "engine/balancer.h"
#include "engine/draft_options.h"
#include "expertly/llm.h"
#include "model/decoder.h"
#include "model/mixers/heads.h"
#include "moe/backends.h"
#include "support/thread_ranks.h"

namespace expertly::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kVocabulary = 200;

// Neither the experts nor the blocks of an MLP divide evenly, and there are fewer KV heads than ranks.
constexpr const char* kLatent = R"({
  "model_type": "deepseek_v3", "vocab_size": 200, "hidden_size": 256, "max_position_embeddings": 512,
  "num_hidden_layers": 2, "first_k_dense_replace": 1, "intermediate_size": 352, "n_group": 1, "topk_group": 1,
  "num_nextn_predict_layers": 1,
  "n_routed_experts": 11, "num_experts_per_tok": 3, "n_shared_experts": 3, "moe_intermediate_size": 96,
  "num_attention_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 128,
  "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64
})";
constexpr const char* kGrouped = R"({
  "model_type": "qwen3_moe", "vocab_size": 200, "hidden_size": 256, "max_position_embeddings": 512,
  "num_hidden_layers": 2, "intermediate_size": 96, "moe_intermediate_size": 96, "norm_topk_prob": true,
  "num_experts": 9, "num_experts_per_tok": 3, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128
})";

// A config in a folder, and random weights for it.
class Model {
 public:
  explicit Model(const char* config, bool with_mtp = false, int seed = 1) {
    std::filesystem::create_directories(folder_);
    std::ofstream(folder_ / "config.json") << config;
    const FormatChooser formats({}, {});
    Layout layout(formats, cpu_backend());
    const ModelSpec spec = read_model_spec(folder_, Scope::whole_model);
    std::vector<Incoming> none;
    const Decoder decoder(layout, spec, draft_to_load(spec, none, {.draft = with_mtp ? "mtp" : ""}));
    std::mt19937 generator(seed);
    for (const Slot& slot : layout.table().slots()) {
      const int rows = slot.weights.rows, cols = slot.weights.cols;
      const float spread = slot.is_vector() ? 0.1F : std::sqrt(3.0F / static_cast<float>(cols));
      std::uniform_real_distribution noise(-spread, spread);
      std::vector<float>& values = values_[slot.tensor_name(kCodes)];
      values.resize(rows * cols, slot.kind == Slot::Kind::gain ? 1 : 0);
      for (float& value : values) value += noise(generator);
      tensors.push_back({slot.tensor_name(kCodes), {values.data(), DType::f32, {rows, cols}}});
    }
  }
  ~Model() { std::filesystem::remove_all(folder_); }

  LLM load(LlmOptions options) const {
    options.random_weights = true;
    options.max_sequences = 4;
    options.step_tokens = 512;
    LLM llm(folder_, options);
    refit(llm);
    return llm;
  }

  void refit(LLM& llm) const {
    Refit refit = llm.refit();
    refit.load(tensors);
    refit.commit();
  }

  std::vector<NamedTensor> tensors;

 private:
  std::map<std::string, std::vector<float>> values_;
  std::filesystem::path folder_ = ::testing::TempDir() + "expertly_ranks_" + std::to_string(getpid());
};

std::vector<int> text(int length) {
  std::vector<int> tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = static_cast<int>(mix_bits(i) % kVocabulary);
  return tokens;
}

std::vector<int> tokens_of(const std::vector<Generated>& output) {
  std::vector<int> tokens(output.size());
  std::ranges::transform(output, tokens.begin(), &Generated::token);
  return tokens;
}

// The median over tokens, since rounding may change the experts of a few.
double typical_error(const std::vector<float>& logits, const std::vector<float>& expected) {
  std::vector<double> errors;
  for (size_t row = 0; row < expected.size(); row += kVocabulary) {
    double error = 0, norm = 0;
    for (size_t i = row; i < row + kVocabulary; ++i) {
      error += std::pow(logits.at(i) - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    errors.push_back(std::sqrt(error / norm));
  }
  std::ranges::sort(errors);
  return errors[errors.size() / 2];
}

class Ranks : public ::testing::TestWithParam<std::tuple<std::string, int>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == "cpu") return;
    if (const std::string reason = why_no_gpu(0); !reason.empty()) GTEST_SKIP() << reason;
    device_ = Device::parse("cuda");
    if (with_mega() && !is_hopper(device_)) GTEST_SKIP() << "the GPU is not a Hopper";
  }

  static bool with_mega() { return std::get<0>(GetParam()) == "mega"; }
  int size() const { return std::get<1>(GetParam()); }

  // Loading ends by freeing memory, which waits for the whole GPU. So does an engine's end. The ranks share
  // one, and so meet before and after their work: no kernel may be waiting for a rank that waits for it.
  template <class Work>
  auto on_engines(const Model& model, LlmOptions options, const Work& work, int ranks = 0) const {
    options.device = device_.name();
    if (with_mega()) options.backend = "mega";
    return on_ranks(ranks > 0 ? ranks : size(), device_, [&](const std::shared_ptr<Collective>& collective) {
      LlmOptions own = options;
      own.collective = collective;
      auto& threads = dynamic_cast<ThreadCollective&>(*collective);
      LLM llm = model.load(own);
      threads.barrier();
      auto result = work(llm);
      threads.barrier();
      return result;
    });
  }

  Device device_;
};

TEST_P(Ranks, SumsAreInTheOrderOfTheRanksWhateverTheirLength) {
  const auto term = [](int rank, int64_t i) {
    const uint64_t noise = mix_bits(i * 8 + rank);
    return bf16(std::ldexp(static_cast<float>(noise % 255) - 127, static_cast<int>(noise >> 60) * 2));
  };
  for (const int64_t count : {1, 77, 1 << 16, (1 << 16) + 37, 1 << 17}) {
    const int parts = count == 77 ? size() - 1 : size();
    const auto wrong = on_ranks(size(), device_, [&](const std::shared_ptr<Collective>& collective) {
      const expertly::Ranks ranks(collective, device_, choose_backend("auto", device_));
      const Runtime& runtime = Runtime::of(device_);
      std::vector<bf16> values(count);
      for (int64_t i = 0; i < count; ++i) values[i] = term(ranks.rank(), i);
      const Backend& backend = choose_backend("auto", device_);
      Program measured;
      ranks.all_reduce(measured, nullptr, count, parts);
      const Memory y(device_, count * sizeof(bf16)), scratch(device_, backend.scratch_bytes(measured));
      runtime.copy(y.data(), values.data(), count * sizeof(bf16), nullptr);
      Program program(scratch.data() + scratch.size() - backend.scratch_bytes(measured));
      ranks.all_reduce(program, reinterpret_cast<bf16*>(y.data()), count, parts);
      backend.run(program, nullptr);
      runtime.copy(values.data(), y.data(), count * sizeof(bf16), nullptr);
      runtime.synchronize(nullptr);
      int differences = 0;
      for (int64_t i = 0; i < count && parts > 1; ++i) {
        float sum = 0;
        for (int rank = 0; rank < parts; ++rank) sum += static_cast<float>(term(rank, i));
        differences += static_cast<float>(values[i]) != static_cast<float>(bf16(sum));
      }
      return differences;
    });
    EXPECT_THAT(wrong, Each(0)) << count << " elements";
  }
}

TEST_P(Ranks, TheEngineMatchesOneRank) {
  for (const char* config : {kLatent, kGrouped}) {
    const Model model(config);
    for (const Format format : {Format::bf16, Format::fp8}) {
      SCOPED_TRACE(fmt::format("{} in {}", config == kLatent ? "MLA" : "GQA", name_of(format)));
      const std::vector<int> prompt = text(24);
      const auto results = on_engines(model, {.quantize = format}, [&](LLM& llm) {
        std::vector<int> tokens = prompt;
        std::vector<float> logprobs;
        const auto outputs = llm.generate({prompt}, {.max_tokens = 9, .temperature = 1, .seed = 1});
        for (const Generated& event : outputs.front()) {
          tokens.push_back(event.token);
          logprobs.push_back(event.logprob);
        }
        return std::tuple(tokens, logprobs, llm.logits(tokens));
      });
      ASSERT_THAT(results, Each(results.front()));

      const auto& [tokens, logprobs, logits] = results.front();
      LLM alone = model.load({.device = device_.name(), .quantize = format});
      // A GPU rounds activations to FP8, whose steps are 32 times those of BF16.
      const double tolerance = format == Format::fp8 && device_.is_gpu() ? 0.1 : 0.02;
      EXPECT_LT(typical_error(logits, alone.logits(tokens)), tolerance);

      const SamplingParams scoring{.max_tokens = 0, .prompt_logprobs = 0, .prompt_logprobs_start = 24};
      std::vector<float> errors = alone.generate({tokens}, scoring).front().front().prompt_logprobs;
      ASSERT_EQ(errors.size(), logprobs.size());
      for (size_t i = 0; i < errors.size(); ++i) errors[i] = std::abs(errors[i] - logprobs[i]);
      std::ranges::sort(errors);
      EXPECT_LT(errors[errors.size() / 2], 2 * tolerance);  // the logits' deviation is about 1
    }
  }
}

TEST_P(Ranks, AllDrawAlikeWithNoSeed) {
  const auto tokens = on_engines(Model(kGrouped), {}, [](LLM& llm) {
    return tokens_of(llm.generate({text(5)}, {.max_tokens = 9, .temperature = 1}).front());
  });
  EXPECT_EQ(tokens.front().size(), 9);
  EXPECT_THAT(tokens, Each(tokens.front()));
}

TEST_P(Ranks, AnInvariantRequestIsUnmovedByItsBatch) {
  const auto same = on_engines(Model(kLatent), {.batch_invariant = true}, [](LLM& llm) {
    const SamplingParams params{.max_tokens = 4, .temperature = 1, .seed = 3};
    const std::vector<Generated> alone = llm.generate({text(5)}, params).front();
    const std::vector<Generated> among = llm.generate({text(300), text(5)}, params).back();  // a long sum
    return int{std::ranges::equal(alone, among, {}, &Generated::logprob, &Generated::logprob)};
  });
  EXPECT_THAT(same, Each(1));
}

TEST_P(Ranks, ARefitThatFailsOnOneRankFailsOnAll) {
  const Model model(kGrouped);
  const NamedTensor sound =
      *std::ranges::find(model.tensors, "model.layers.1.mlp.experts.8.up_proj.weight", &NamedTensor::name);
  std::vector<float> not_numbers(sound.tensor.size(), NAN);
  NamedTensor spoilt = sound;
  spoilt.tensor.data = not_numbers.data();
  const auto versions = on_engines(model, {}, [&](LLM& llm) {
    const std::vector<float> before = llm.logits(text(3));
    EXPECT_THAT([&] { llm.refit(true).load({&spoilt, 1}); }, ThrowsMessage<Error>(HasSubstr("holds a NaN")));
    EXPECT_THAT([&] { llm.logits(text(3)); },
                ThrowsMessage<Error>(HasSubstr("must still write " + sound.name)));
    Refit repair = llm.refit(true);
    repair.load({&sound, 1});
    repair.commit();
    EXPECT_EQ(llm.logits(text(3)), before);
    return llm.weight_version();
  });
  EXPECT_THAT(versions, Each(2));
}

// The parameter's number is that of the attention groups. There are four ranks.
class AttentionGroups : public Ranks {
 protected:
  template <class Work>
  auto on_groups(const Model& model, LlmOptions options, const Work& work) const {
    options.attention_ranks = 4 / size();
    const auto results = on_engines(model, options, work, 4);
    EXPECT_THAT(results, Each(results.front()));
    return results.front();
  }

  // The tokens, and their log-probabilities.
  using Output = std::pair<std::vector<int>, std::vector<float>>;

  // Requests join one by one, so prefills of any length meet decoding and idle groups.
  static std::vector<Output> staggered(LLM& llm, const std::vector<int>& lengths) {
    std::map<int64_t, size_t> places;
    std::vector<Output> outputs;
    while (outputs.size() < lengths.size() || llm.busy()) {
      if (const size_t next = outputs.size(); next < lengths.size()) {
        const SamplingParams params{.max_tokens = 4 + lengths[next] % 7, .temperature = 1, .seed = 1};
        places[llm.submit(outputs.emplace_back(text(lengths[next]), 0).first, params)] = next;
      }
      for (const Generated& event : llm.step()) {
        outputs[places.at(event.request)].first.push_back(event.token);
        outputs[places.at(event.request)].second.push_back(event.logprob);
      }
    }
    return outputs;
  }

  void expect_scores_of(LLM& alone, const std::vector<Output>& outputs, Format format) const {
    for (const auto& [tokens, logprobs] : outputs) {
      const SamplingParams scoring{
          .max_tokens = 0,
          .prompt_logprobs = 0,
          .prompt_logprobs_start = static_cast<int>(tokens.size() - logprobs.size())};
      std::vector<float> errors = alone.generate({tokens}, scoring).front().front().prompt_logprobs;
      ASSERT_GE(logprobs.size(), 4);
      for (size_t i = 0; i < errors.size(); ++i) errors[i] = std::abs(errors[i] - logprobs[i]);
      std::ranges::sort(errors);
      EXPECT_LT(errors[(errors.size() - 1) / 2], format == Format::fp8 && device_.is_gpu() ? 0.2 : 0.04);
    }
  }
};

TEST_P(AttentionGroups, MatchOneRankUnderUnevenLoad) {
  for (const auto& [config, format] : {std::pair(kLatent, Format::fp8), {kGrouped, Format::bf16}}) {
    const Model model(config);
    const auto [outputs, logits] = on_groups(model, {.quantize = format}, [](LLM& llm) {
      return std::pair(staggered(llm, {5, 300, 1, 40, 41, 2, 17}), llm.logits(text(24)));
    });
    LLM alone = model.load({.device = device_.name(), .quantize = format});
    expect_scores_of(alone, outputs, format);
    EXPECT_LT(typical_error(logits, alone.logits(text(24))),
              format == Format::fp8 && device_.is_gpu() ? 0.1 : 0.02);
  }
}

TEST_P(AttentionGroups, MatchOneRankAfterARefit) {
  const Model before(kGrouped), after(kGrouped, false, 2);
  const auto [old_outputs, outputs] = on_groups(before, {}, [&](LLM& llm) {
    const std::vector<Output> first = staggered(llm, {5, 130, 1, 40});
    after.refit(llm);
    return std::pair(first, staggered(llm, {5, 130, 1, 40}));
  });
  EXPECT_NE(outputs, old_outputs);
  LLM alone = after.load({.device = device_.name()});
  expect_scores_of(alone, outputs, Format::bf16);
}

TEST_P(AttentionGroups, NeitherDraftsNorItsGroupChangeAnInvariantRequest) {
  const Model model(kLatent, true);
  const std::vector lengths{6, 70, 3, 20, 13};
  const auto one_at_a_time = on_groups(model, {.batch_invariant = true}, [&](LLM& llm) {
    std::vector<Output> outputs;
    for (int i = 4; i >= 0; --i) outputs.insert(outputs.begin(), staggered(llm, {lengths[i]}).front());
    return outputs;
  });
  const auto [drafted, count] =
      on_groups(model, {.batch_invariant = true, .draft = "mtp", .draft_tokens = 2}, [&](LLM& llm) {
        const std::vector<Output> outputs = staggered(llm, lengths);
        return std::pair(outputs, llm.stats().drafted_tokens);
      });
  EXPECT_GT(count, 0);
  EXPECT_EQ(drafted, one_at_a_time);
}

TEST_P(AttentionGroups, EachHoldsItsOwnTokens) {
  const auto [pages, running, preemptions] = on_groups(Model(kGrouped), {.cache_tokens = 128}, [&](LLM& llm) {
    for (int i = 0; i < size(); ++i) llm.submit(std::vector(120, i), {.max_tokens = 5});
    llm.step();
    const EngineStats stats = llm.stats();
    while (llm.busy()) llm.step();
    return std::tuple(stats.pages, stats.running, llm.stats().preemptions);
  });
  EXPECT_EQ(pages, 2 * size());
  EXPECT_EQ(running, size());
  EXPECT_EQ(preemptions, 0);
}

const auto name_of_case = [](const auto& info) {
  return fmt::format("{}_{}", std::get<0>(info.param), std::get<1>(info.param));
};

INSTANTIATE_TEST_SUITE_P(, AttentionGroups,
                         ::testing::Combine(::testing::Values("cpu", "cuda", "mega"),
                                            ::testing::Values(2, 4)),
                         name_of_case);

INSTANTIATE_TEST_SUITE_P(, Ranks,
                         ::testing::Combine(::testing::Values("cpu", "cuda", "mega"),
                                            ::testing::Values(2, 4, 8)),
                         name_of_case);

// Rank 0 of two, to whom the other seems to send whatever it sends. NCCL's group of one moves the bytes.
class Echo final : public Collective {
 public:
  Echo(std::shared_ptr<Collective> nccl, bool in_graphs)
      : Collective(0, 2, nccl->device), nccl_(std::move(nccl)), in_graphs_(in_graphs) {}

  void all_gather(const void* from, void* to, size_t bytes, Stream stream) override {
    nccl_->all_gather(from, to, bytes, stream);
    nccl_->all_to_all(from, static_cast<std::byte*>(to) + bytes, bytes, stream);
    ++calls;
  }

  void all_to_all(const void* from, void* to, size_t bytes, Stream stream) override {
    all_gather(from, to, bytes, stream);
  }

  // As the other rank has as many tokens, it sends back what it is sent.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Stream stream) override {
    Transfers out(sends.begin(), sends.end()), in(receives.begin(), receives.end());
    for (Transfers* transfers : {&out, &in}) {
      for (Transfer& transfer : *transfers) transfer.peer = 0;
    }
    nccl_->exchange(out, in, stream);
    ++calls;
  }

  bool capturable() const override { return in_graphs_; }

  int calls = 0;

 private:
  std::shared_ptr<Collective> nccl_;
  bool in_graphs_;
};

TEST(NcclRanks, AGraphHoldsTheSums) {
  if (const std::string reason = why_no_gpu(0); !reason.empty()) GTEST_SKIP() << reason;
  if (!dlopen("libnccl.so.2", RTLD_NOW)) GTEST_SKIP() << "NCCL is not installed";
  std::string id;
  const std::shared_ptr<Collective> nccl = connect_nccl(
      {0, 1, [&](auto&, auto& value) { id = value; }, [&](auto&) { return id; }}, Device::parse("cuda"));
  const Model model(kLatent);
  for (const int attention_ranks : {2, 1}) {
    // With two groups, the other's events are an echo too, and the prompts' common page keeps both in this
    // one.
    const auto run = [&](bool in_graphs) {
      const auto echo = std::make_shared<Echo>(nccl, in_graphs);
      LLM llm = model.load({.device = "cuda", .collective = echo, .attention_ranks = attention_ranks});
      const auto outputs =
          llm.generate({text(100), text(300)}, {.max_tokens = 20, .temperature = 1, .seed = 3});
      return std::tuple(tokens_of(outputs[0]), outputs[1].back().logprob, echo->calls);
    };
    const auto [tokens, logprob, calls] = run(false);
    const auto [replayed_tokens, replayed_logprob, captured_calls] = run(true);
    EXPECT_EQ(tokens.size(), 20 * 2 / attention_ranks);
    EXPECT_EQ(replayed_tokens, tokens);
    EXPECT_EQ(replayed_logprob, logprob);
    EXPECT_LT(captured_calls, calls);
  }
}

TEST(Balancer, FollowsAPrefixUntilItsGroupIsFarBusierThanAnother) {
  Balancer balancer(4, 100);
  int64_t id = 0;
  const auto place = [&](const std::vector<int>& prompt, const std::string& salt = "") {
    return balancer.place(id++, prompt, salt);
  };
  EXPECT_EQ(place(std::vector(900, 7)), 0);
  EXPECT_EQ(place(text(640)), 1);
  EXPECT_EQ(place(text(700)), 1);
  EXPECT_EQ(place(text(640), "salt"), 2);
  EXPECT_EQ(place(text(5)), 3);
  EXPECT_EQ(place(text(5)), 3);  // it is still the least busy

  for (int i = 0; i < 400; ++i) place(text(640));
  for (int group = 0; group < 4; ++group) EXPECT_NEAR(balancer.unfinished(group), 101, 3);

  balancer.remove_all();
  balancer.forget_prefixes();
  EXPECT_FALSE(balancer.busy());
  std::set<int> used;
  for (int i = 0; i < 4; ++i) {
    used.insert(place(std::vector(900, i + 7)));
    balancer.remove(id - 1);
  }
  EXPECT_EQ(used.size(), 4);
}

TEST(Heads, EveryQueryHeadIsSummedOnceBesideItsKeys) {
  std::mt19937 generator(2);
  const auto pick = [&](int most) { return std::uniform_int_distribution(1, most)(generator); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int kv_heads = pick(9), group = pick(9), width = 16 * pick(16), ranks = pick(20);
    const int granule = pick(2) == 1 ? 8 : kScaleBlock;
    const GqaSpec spec{.heads = kv_heads * group, .kv_heads = kv_heads, .head_width = width};
    int next = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto [queries, keys] = Heads::of(spec, granule, rank, ranks);
      ASSERT_TRUE(queries.count > 0 && queries.count % keys.count == 0 && queries.parts <= ranks);
      for (int head = 0; head < queries.count; ++head)
        ASSERT_EQ((queries.first + head) / group, keys.first + head / (queries.count / keys.count));
      ASSERT_EQ(queries.first * width % granule + keys.first * width % granule, 0);
      if (rank >= queries.parts) continue;
      ASSERT_EQ(queries.first, next);
      next += queries.count;
    }
    ASSERT_EQ(next, spec.heads);
  }
}

}  // namespace
}  // namespace expertly::testing
