// The public C++ interface, on random weights. tests/python judges its numbers against transformers.
#include "expertly/llm.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <span>

#include "core/runtime.h"
#include "expertly/error.h"

namespace expertly {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kVocabulary = 200;
constexpr const char* kConfig = R"({
  "model_type": "deepseek_v2", "vocab_size": 200, "hidden_size": 160, "max_position_embeddings": 256,
  "num_hidden_layers": 3, "first_k_dense_replace": 1, "intermediate_size": 224,
  "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 96,
  "num_attention_heads": 4, "q_lora_rank": null, "kv_lora_rank": 128,
  "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 64
})";

std::vector<int> tokens_of(const std::vector<Generated>& output) {
  std::vector<int> tokens(output.size());
  std::ranges::transform(output, tokens.begin(), &Generated::token);
  return tokens;
}

// The parameter is a device, or "portable" for the cuda backend on any GPU.
class LlmTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string reason = why_no_gpu(0); GetParam() != "cpu" && !reason.empty())
      GTEST_SKIP() << reason;
    std::filesystem::create_directories(folder_);
    std::ofstream(folder_ / "config.json") << kConfig;
  }

  void TearDown() override { std::filesystem::remove_all(folder_); }

  LLM load(std::optional<Format> quantize = {}) const {
    return LLM(folder_, {.device = device(),
                         .backend = GetParam() == "portable" ? "cuda" : "auto",
                         .quantize = quantize,
                         .batch_invariant = true,
                         .random_weights = true});
  }

  static std::string device() { return GetParam() == "cpu" ? "cpu" : "cuda"; }

  std::filesystem::path folder_ = ::testing::TempDir() + "expertly_llm_" + std::to_string(getpid());
};

TEST_P(LlmTest, GreedyTokensAreTheLargestLogitsOfThePromptPass) {
  for (const Format format : {Format::bf16, Format::fp8}) {
    LLM llm = load(format);
    std::vector<int> tokens = {5, 6, 7};
    const std::vector<int> output = tokens_of(llm.generate({tokens}, {.max_tokens = 70}).front());
    ASSERT_EQ(output.size(), 70);
    tokens.insert(tokens.end(), output.begin(), output.end());
    const std::vector<float> logits = llm.logits(tokens);
    for (size_t i = 3; i < tokens.size(); ++i) {
      const auto row = std::span(logits).subspan((i - 1) * kVocabulary, kVocabulary);
      EXPECT_EQ(std::ranges::max_element(row) - row.begin(), tokens[i]) << "token " << i;
    }
  }
}

TEST_P(LlmTest, ARequestIsUnmovedByOthersThatComeAndGo) {
  LLM llm = load();
  const SamplingParams params{.max_tokens = 12, .temperature = 1, .seed = 7};
  const std::vector<int> alone = tokens_of(llm.generate({{1, 2, 3}}, params).front());

  const int64_t cancelled = llm.submit({9}, params);
  const int64_t watched = llm.submit({1, 2, 3}, params);
  std::vector<Generated> output;
  for (int step = 0; llm.busy(); ++step) {
    if (step == 2) llm.submit(std::vector<int>(100, 4), params);
    if (step == 4) llm.cancel(cancelled);
    for (const Generated& generated : llm.step()) {
      EXPECT_TRUE(step < 4 || generated.request != cancelled);
      if (generated.request == watched) output.push_back(generated);
    }
  }
  ASSERT_EQ(tokens_of(output), alone);
  EXPECT_EQ(output.back().finish, Finish::length);
}

TEST_P(LlmTest, ABadPromptFailsItsBatchAndLeavesTheEngineIdle) {
  LLM llm = load();
  const auto out_of_range = [&] { llm.generate({{1}, {kVocabulary}}, {}); };
  EXPECT_THAT(out_of_range, ThrowsMessage<Error>(HasSubstr("token id 200")));
  EXPECT_THAT([&] { llm.logits(std::vector<int>(257)); }, ThrowsMessage<Error>(HasSubstr("257 tokens")));
  EXPECT_FALSE(llm.busy());
  EXPECT_EQ(llm.generate({{1}}, {.max_tokens = 2}).front().size(), 2);
}

TEST_P(LlmTest, TheLibrarysOwnFormatsAreRefused) {
  for (const Format format : {Format::f16, Format::f32, Format::bf16_pair, Format::mxfp4_fp8})
    EXPECT_THAT([&] { load(format); },
                ThrowsMessage<Error>(HasSubstr(std::string(name_of(format)) + " is the")));
}

TEST_P(LlmTest, InspectRefusesATensorThatIsStoredTwice) {
  const std::string header = R"({
    "model.layers.1.mlp.gate.weight": {"dtype": "BF16", "shape": [8, 160], "data_offsets": [0, 2560]},
    "model.layers.1.mlp.router.weight": {"dtype": "BF16", "shape": [8, 160], "data_offsets": [2560, 5120]}
  })";
  const uint64_t size = header.size();
  std::ofstream(folder_ / "model.safetensors")
      << std::string_view(reinterpret_cast<const char*>(&size), sizeof size) << header
      << std::string(5120, 0);
  EXPECT_THAT([&] { inspect(folder_); }, ThrowsMessage<Error>(HasSubstr("hold the same weights")));
}

INSTANTIATE_TEST_SUITE_P(Devices, LlmTest, ::testing::Values("cpu", "cuda", "portable"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace expertly
