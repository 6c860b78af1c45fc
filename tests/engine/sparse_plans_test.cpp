// What the engine plans for the sparse models, at their published sizes. Planning takes no memory and no GPU.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "core/check.h"
#include "engine/capacity.h"
#include "engine/draft_options.h"
#include "engine/runner.h"

namespace expertly {
namespace {

constexpr int kContext = 1 << 20;
constexpr const char* kFp8 =
    R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})";

std::string deepseek_v32() {
  return fmt::format(R"("model_type": "deepseek_v32", "vocab_size": 129280, "hidden_size": 7168,
    "num_hidden_layers": 61, "num_nextn_predict_layers": 1, "first_k_dense_replace": 3, "intermediate_size": 18432,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64, "index_topk": 2048, {})",
                     kFp8);
}

std::string glm_5_2() {
  return fmt::format(R"("model_type": "glm_moe_dsa", "vocab_size": 154880, "hidden_size": 6144,
    "num_hidden_layers": 78, "num_nextn_predict_layers": 1, "first_k_dense_replace": 3, "intermediate_size": 12288,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048,
    "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32, "index_topk": 2048, "index_topk_freq": 4,
    "index_skip_topk_offset": 3, {})",
                     kFp8);
}

std::string glm_5_3_flash() {
  return fmt::format(R"("model_type": "glm5_next_text", "vocab_size": 154880, "hidden_size": 4096,
    "num_hidden_layers": 45, "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3, "intermediate_size": 12288, "hc_mult": 4,
    "n_routed_experts": 288, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048,
    "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0, "v_head_dim": 256, "index_n_heads": 32, "index_topk": 2048, "index_kpool": 4, {})",
                     kFp8);
}

std::string deepseek_v4_flash() {
  std::vector ratios{0, 0};
  while (ratios.size() < 43) ratios.push_back(ratios.size() % 2 == 0 ? 4 : 128);
  return fmt::format(R"("model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096,
    "num_hidden_layers": 43, "num_nextn_predict_layers": 1,
    "hc_mult": 4, "compress_ratios": [{}], "expert_dtype": "fp4",
    "n_routed_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 1, "moe_intermediate_size": 2048,
    "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024,
    "sliding_window": 128, "index_n_heads": 64, "index_topk": 512, {})",
                     fmt::join(ratios, ", "), kFp8);
}

std::string qwen_3_8_flash_next() {
  return R"("model_type": "qwen4_exp_text", "vocab_size": 248320, "eos_token_id": 248044, "hidden_size": 2560,
    "num_hidden_layers": 48, "mtp_num_hidden_layers": 1,
    "linear_num_value_heads": 48, "ple_layer_ids": [2], "ngram_vocab_size_base": 20000000,
    "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640, "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256,
    "partial_rotary_factor": 0.25, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128,
    "indexer_compress_ratio": 4, "indexer_budget": 2048)";
}

ModelSpec spec_of(const std::string& keys) {
  const std::filesystem::path path = ::testing::TempDir() + fmt::format("expertly_plan_{}.json", getpid());
  std::ofstream(path) << fmt::format(R"({{"max_position_embeddings": {}, {}}})", kContext, keys);
  ModelSpec spec = read_model_spec(path, Scope::whole_model);
  std::filesystem::remove(path);
  return spec;
}

struct Planned {
  ModelSpec spec;
  std::vector<Incoming> tensors;
  FormatChooser formats{spec.quantization, std::nullopt, {}};
  Layout layout;
  Decoder decoder;

  Planned(const std::string& keys, const Backend& backend, const LlmOptions& options = {})
      : spec(spec_of(keys)),
        layout(formats, backend, Ranks(options.collective, {}, backend, options.attention_ranks)),
        decoder(layout, spec, draft_to_load(spec, tensors, options)) {}
};

#if EX_HAS_CUDA
void check_scratch(const std::string& keys, const Backend& backend, const std::string& draft = {}) {
  const LlmOptions options{.random_weights = true, .draft = draft};
  const Planned model(keys, backend, options);
  const std::string name =
      fmt::format("{}_{}{}", model.spec.family, backend.name(), draft.empty() ? "" : "_" + draft);
  SCOPED_TRACE(name);
  const Limits limits = wanted_limits(model.decoder, Device{0}, options);
  const size_t bytes = Runner::work_bytes(model.decoder, limits);
  EXPECT_LT(bytes, size_t{2} << 30);
  EXPECT_EQ(limits.context, kContext);
  EXPECT_EQ(limits.sequences, 1024);
  EXPECT_GE(limits.step_tokens, draft.empty() ? 5120 : 4096);
  if (!draft.empty()) {
    EXPECT_GE(limits.verified_tokens(), CacheLayout(model.decoder.caches()).has_state() ? 128 : 1024);
  }
  ::testing::Test::RecordProperty(
      name, fmt::format("{} MiB for {} tokens, of which {} are verified", bytes >> 20, limits.step_tokens,
                        limits.verified_tokens()));
}

TEST(SparsePlans, ScratchStaysUnder2GiBAtAMillionTokens) {
  for (const std::string& keys :
       {deepseek_v32(), glm_5_2(), glm_5_3_flash(), deepseek_v4_flash(), qwen_3_8_flash_next()}) {
    for (const char* draft : {"", "lookup", "mtp"}) {
      check_scratch(keys, hopper_backend(), draft);
      check_scratch(keys, cuda_backend(), draft);
    }
  }
}

// The first of eight ranks. Planning sends nothing.
struct Unconnected : Collective {
  Unconnected() : Collective(0, 8, {}) {}
  void all_gather(const void* /*from*/, void* /*to*/, size_t /*bytes*/, Stream /*stream*/) override {
    FAIL();
  }
  void all_to_all(const void* /*from*/, void* /*to*/, size_t /*bytes*/, Stream /*stream*/) override {
    FAIL();
  }
};

TEST(SparsePlans, ScratchStaysUnder2GiBOnEachOfEightRanks) {
  for (const std::string& keys : {deepseek_v32(), glm_5_3_flash(), qwen_3_8_flash_next()}) {
    for (const int attention_ranks : {1, 8}) {
      LlmOptions options{.random_weights = true, .draft = "mtp"};
      options.collective = std::make_shared<Unconnected>();
      options.attention_ranks = attention_ranks;
      const Planned model(keys, hopper_backend(), options);
      const Limits limits = wanted_limits(model.decoder, Device{0}, options);
      SCOPED_TRACE(fmt::format("{} in groups of {}", model.spec.family, attention_ranks));
      EXPECT_LT(Runner::work_bytes(model.decoder, limits), size_t{2} << 30);
      EXPECT_GE(limits.verified_tokens(), 256);
    }
  }
}

TEST(SparsePlans, TheStepAndTheSequencesThatAreAskedForAreKept) {
  const Planned model(deepseek_v32(), hopper_backend());
  EXPECT_EQ(wanted_limits(model.decoder, Device{0}, {.step_tokens = 8192}).step_tokens, 8192);
  const Limits many = wanted_limits(model.decoder, Device{0}, {.max_context = 4096, .max_sequences = 8000});
  EXPECT_EQ(many.sequences, 8000);
  EXPECT_GE(many.step_tokens, 8000);
  const Planned hybrid(qwen_3_8_flash_next(), hopper_backend());
  const LlmOptions drafting{.step_tokens = 4096, .draft = "lookup"};
  EXPECT_EQ(wanted_limits(hybrid.decoder, Device{0}, drafting).verified_tokens(), 1024);
}
#endif

TEST(SparsePlans, BeyondTheBudgetAStepCostsOnlyTheIndexersKeys) {
  struct Case {
    std::string keys;
    double always_read, chosen;  // bytes for each token
  };
  // DeepSeek-V4 sees all of its blocks of 128, for which every page has room.
  for (const auto& [keys, always_read, chosen] :
       {Case{deepseek_v32(), 61 * 256, 61 * 1152}, Case{glm_5_2(), 21 * 256, 78 * 1152},
        Case{deepseek_v4_flash(), 21 * 64 + 20 * 16, 21 * 256},
        Case{qwen_3_8_flash_next(), 12 * 64, 12 * 2048}}) {
    Planned model(keys, cpu_backend());
    const StepCosts costs = plan_drafting(model.decoder, model.layout.table(), {}, {.draft = "lookup"}).costs;
    const auto added = [&](int64_t length) {
      return costs.of({2, 2 * length + 2}, 0) - costs.of({2, 2 * length}, 0);
    };
    EXPECT_NEAR(added(2000), 2 * (always_read + chosen), 0.1) << model.spec.family;
    EXPECT_NEAR(added(2048), 2 * always_read, 0.1) << model.spec.family;
  }
}

}  // namespace
}  // namespace expertly
