// The engine: a checkpoint in, token ids out.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>

#include "expertly/moe.h"

namespace expertly {

// Called with bytes done and bytes in all. It may throw to stop the work.
using Progress = std::function<void(size_t, size_t)>;

struct LlmOptions {
  std::string device = "auto";
  std::optional<Format> quantize{};
  std::optional<int> max_context{};  // by default the model's, or what the memory holds if that is less
  double memory_fraction = 0.9;      // of the memory that is free at the start
  bool batch_invariant = false;
  bool random_weights = false;  // for benchmarks: only the config is read
  Progress progress{};
};

struct SamplingParams {
  int max_tokens = 64;
  float temperature = 0;
  float top_p = 1;
  int top_k = 0;
  std::optional<uint64_t> seed{};
  bool ignore_eos = false;
  std::vector<int> stop_token_ids{};  // besides the checkpoint's end tokens
  int top_logprobs = 0;
  bool return_experts = false;

  void validate() const;
};

enum class Finish : uint8_t { running, stop, length };

// One generated token. Log-probabilities are the model's own, before temperature, top-k and top-p.
struct Generated {
  int64_t request = 0;
  int token = 0;
  float logprob = 0;
  Finish finish = Finish::running;
  std::vector<std::pair<int, float>> top_logprobs{};
  std::vector<int> experts{};  // [tokens read since the last event, MoE layers, top_k]
};

struct ModelInfo {
  std::string family;
  int layers = 0, moe_layers = 0;
  int hidden_size = 0, vocab_size = 0, max_positions = 0;
  std::string attention;
  std::optional<MoeSpec> moe;
  std::vector<int> end_tokens;
  std::map<std::string, size_t> bytes_by_format;
  size_t weight_bytes = 0;
  size_t kv_bytes_per_token = 0;
  bool has_weights = false;
  std::string why_not_on_gpu;  // from inspect(): empty if this build has GPU kernels that suit its shapes
  std::vector<std::string> warnings;
};

// Reads the config, and the tensors' headers if there are any. Throws if the model cannot run.
ModelInfo inspect(const std::filesystem::path& folder_or_config, std::optional<Format> quantize = {});

// One thread at a time may use an LLM and its refits.
class LLM {
 public:
  explicit LLM(const std::filesystem::path& folder, const LlmOptions& options = {});
  LLM(LLM&&) noexcept;
  LLM& operator=(LLM&&) noexcept;
  ~LLM();

  const ModelInfo& info() const;
  Device device() const;
  int max_context() const;
  size_t cache_bytes() const;

  // Each prompt's tokens, in order. The end token is included.
  std::vector<std::vector<Generated>> generate(const std::vector<std::vector<int>>& prompts,
                                               const SamplingParams& params);

  // The same, a step at a time: step() gives at most one token for each request.
  int64_t submit(std::vector<int> prompt, const SamplingParams& params);
  std::vector<Generated> step();
  void cancel(int64_t request);
  bool busy() const;

  // Row-major [tokens, vocab_size].
  std::vector<float> logits(const std::vector<int>& tokens);

  Refit refit(bool partial = false);
  void refit_from(const std::filesystem::path& folder, bool partial = false, const Progress& progress = {});
  int64_t weight_version() const;
  std::map<std::string, uint64_t> checksums() const;

  // Gives memory back and keeps its addresses. Dropped weights need a full refit after wake().
  void sleep(bool drop_weights = false);
  void wake(bool with_cache = true);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace expertly
