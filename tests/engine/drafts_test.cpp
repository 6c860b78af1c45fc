// Steps that take several tokens for a sequence and keep only some, through real kernels and graphs.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "core/runtime.h"
#include "expertly/llm.h"

namespace expertly {
namespace {

// A small vocabulary makes many drafts right by chance. Windows and MLA take different kernels.
constexpr const char* kSliding = R"({
  "model_type": "qwen2_moe", "vocab_size": 8, "hidden_size": 128, "max_position_embeddings": 512,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
  "use_sliding_window": true, "sliding_window": 20, "num_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 64
})";
constexpr const char* kLatent = R"({
  "model_type": "deepseek_v2", "vocab_size": 8, "hidden_size": 128, "max_position_embeddings": 512,
  "num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
  "num_attention_heads": 4, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 64,
  "num_nextn_predict_layers": 1
})";
constexpr const char* kHybrid = R"({
  "model_type": "qwen3_next", "vocab_size": 8, "hidden_size": 128, "max_position_embeddings": 512,
  "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
  "head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 4,
  "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mtp_num_hidden_layers": 1
})";

using Output = std::vector<std::tuple<int, float, Finish, std::vector<uint16_t>>>;

class Drafted : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string reason = why_no_gpu(0); GetParam() != "cpu" && !reason.empty())
      GTEST_SKIP() << reason;
    std::filesystem::create_directories(folder_);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // The requests outgrow the cache together, so some are preempted.
  std::pair<std::vector<Output>, EngineStats> run(const char* config, const char* draft = "",
                                                  std::optional<int> drafts = {}) const {
    std::ofstream(folder_ / "config.json") << config;
    LLM llm(folder_, {.backend = GetParam() == "gpu" ? "auto" : GetParam(),
                      .batch_invariant = true,
                      .random_weights = true,
                      .step_tokens = 100,
                      .cache_tokens = 512,
                      .draft = draft,
                      .draft_tokens = drafts});
    std::mt19937 generator(1);
    std::vector<Output> outputs(19);
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::vector<int> prompt(1 + generator() % 90);
      for (int& token : prompt) token = static_cast<int>(generator() % 8);
      llm.submit(prompt, {.max_tokens = static_cast<int>(1 + generator() % 150),
                          .temperature = i % 2 == 0 ? 0 : 0.7F,
                          .seed = i,
                          .stop_token_ids = std::vector<int>(i % 4 == 1, 3),
                          .return_experts = true,
                          .min_tokens = 1,
                          .frequency_penalty = i % 3 == 0 ? 0.1F : 0});
    }
    while (llm.busy()) {
      for (const Generated& event : llm.step())
        outputs.at(event.request).emplace_back(event.token, event.logprob, event.finish, event.experts);
    }
    return {outputs, llm.stats()};
  }

  std::filesystem::path folder_ = ::testing::TempDir() + "expertly_drafts_" + std::to_string(getpid());
};

TEST_P(Drafted, ChangesNoTokenAndNoBit) {
  for (const char* config : {kSliding, kLatent, kHybrid}) {
    const auto [expected, plain] = run(config);
    for (const int drafts : {1, 5}) {
      const auto [outputs, stats] = run(config, config == kSliding || drafts == 1 ? "lookup" : "mtp", drafts);
      EXPECT_TRUE(outputs == expected) << drafts << " drafts";
      EXPECT_GT(stats.accepted_tokens, 0);
      EXPECT_GT(stats.drafted_tokens, stats.accepted_tokens);
      EXPECT_GT(stats.preemptions, 0);
      EXPECT_LT(stats.steps, plain.steps);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Drafted, ::testing::Values("cpu", "gpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace expertly
