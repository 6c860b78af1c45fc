// The engine: a checkpoint in, token ids out.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "expertly/moe.h"

namespace expertly {

struct LlmOptions {
  std::string device = "auto";
  std::string backend = "auto";  // as in MoeOptions
  std::optional<Format> quantize{};
  std::optional<int> max_context{};  // by default the model's, or what the memory holds if that is less
  double memory_fraction = 0.9;      // of the memory that is free at the start
  bool batch_invariant = false;
  bool fp8_activations = false;  // for MXFP4 experts: see MoeSpec
  bool random_weights = false;   // for benchmarks: only the config is read
  Progress progress{};
  // Makes this one rank of the model. Every rank then makes the same calls in the same order, and gets the
  // same results. Sizes in bytes, and checksums, are those of the rank's own share.
  std::shared_ptr<Collective> collective{};

  std::optional<int> max_sequences{};  // that run at once: by default 1024 on a GPU and 256 on the CPU
  std::optional<int> step_tokens{};    // that one step reads: 8192 and 512
  std::optional<int> cache_tokens{};   // rounded up to whole pages; by default what memory_fraction leaves
  std::vector<int> end_tokens{};       // such as the tokenizer's; they join the configs', if those name any

  // Each decode step also verifies some guesses, and so may give several tokens. They are the tokens that it
  // would have drawn without drafts. "mtp" guesses with the checkpoint's multi-token-prediction head, and
  // "lookup" from the request's own text and that of others with the same prompt. Anything else is the folder
  // of an EAGLE-3 or DFlash draft.
  std::string draft{};
  std::optional<int> draft_tokens{};  // by default, each step has as many as pay, which may be none

  Format kv_format = Format::bf16;  // or fp8, in which the cache holds nearly twice the tokens

  std::optional<Format> quantize_head{};  // for the output head, which `quantize` leaves alone

  // Divides the collective's ranks into attention groups of this many; by default they are all one. Each
  // group has its own requests and cache, and the experts span all ranks. max_sequences, step_tokens and
  // cache_tokens are then each group's. Every rank still makes the same calls, and gets the same results.
  std::optional<int> attention_ranks{};
};

// The distribution that log-probabilities and ranks describe. It never changes which token is drawn.
enum class LogprobsMode : uint8_t {
  raw,        // the model's own
  tempered,   // after logit_bias, the penalties, the mask and the temperature
  processed,  // after top-k, top-p and min-p too
};

// The logits pass through logit_bias, the penalties, the mask, temperature, top-k, top-p and min-p, in that
// order. If a mask allows only tokens that min_tokens, bad_words or logit_bias bar, one of those is drawn.
struct SamplingParams {
  static constexpr int kMaxTopLogprobs = 20;  // unless max_logprobs is raised
  static constexpr int kTopLogprobsLimit = 1024;
  static constexpr int kMaxBiases = 1024;
  static constexpr int kMaxBadWordTokens = 2048;
  static constexpr int kMaxSaltBytes = 1024;

  int max_tokens = 64;  // 0 only reads the prompt
  float temperature = 0;
  float top_p = 1;
  int top_k = 0;
  std::optional<uint64_t> seed{};
  bool ignore_eos = false;
  std::vector<int> stop_token_ids{};  // besides the checkpoint's end tokens
  int top_logprobs = 0;
  bool return_experts = false;

  float min_p = 0;
  int min_tokens = 0;            // no stop token is drawn until there are this many
  float presence_penalty = 0;    // over the output
  float frequency_penalty = 0;   // likewise
  float repetition_penalty = 1;  // over the prompt and the output
  std::map<int, float> logit_bias{};
  bool masked = false;  // each token waits for LLM::allow_tokens

  std::optional<int> prompt_logprobs{};  // scores the prompt, with this many of the likeliest at each token
  int prompt_logprobs_start = 0;         // the first token to score; token 0 has no score

  LogprobsMode logprobs_mode = LogprobsMode::raw;  // in the others, a prompt is scored at the temperature
  int max_logprobs = kMaxTopLogprobs;              // caps top_logprobs and prompt_logprobs
  bool return_ranks = false;
  bool return_candidates = false;
  std::optional<std::vector<int>> allowed_token_ids{};  // a mask that holds for every token
  std::vector<std::vector<int>> bad_words{};            // runs of tokens that the output may not hold
  std::string cache_salt{};  // only requests with the same salt share cached prefixes

  void validate() const;
};

enum class Finish : uint8_t { running, stop, length, abort, error };

// What becomes of unfinished requests: they end, they will recompute their KV, or they keep it.
enum class Pause : uint8_t { abort, retract, in_place };

using TopLogprobs = std::vector<std::pair<int, float>>;  // likeliest first

// A request's next token, or its end without one: an abort, an error, or the length when max_tokens is 0.
struct Generated {
  int64_t request = 0;
  int token = -1;
  float logprob = 0;
  Finish finish = Finish::running;
  int64_t weight_version = 0;
  TopLogprobs top_logprobs{};
  std::vector<uint16_t> experts{};  // [tokens read since the last event, MoE layers, top_k]
  std::string error{};

  // With the first token only.
  int cached_tokens = 0;                 // of the prompt, that came from the prefix cache
  std::vector<float> prompt_logprobs{};  // up to the prompt's last token
  std::vector<TopLogprobs> prompt_top_logprobs{};
  std::vector<int> prompt_ranks{};
  double queue_seconds = 0;  // from submission until the request first ran

  // Only if the request asks for them.
  int rank = 0;                   // 1 for the likeliest token
  std::vector<int> candidates{};  // the tokens that this one was drawn from, ascending
};

struct EngineStats {
  int running = 0, waiting = 0;
  int pages = 0;
  int free_pages = 0;
  int cached_pages = 0;  // that only the prefix cache holds; the rest belong to running requests

  // Totals since the start.
  int64_t steps = 0, preemptions = 0;
  int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0;
};

struct ModelInfo {
  std::string family;
  int layers = 0, moe_layers = 0;
  std::vector<int> moe_layer_ids;  // the decoder layers that have experts
  int hidden_size = 0, vocab_size = 0, max_positions = 0;
  std::string attention;
  std::optional<MoeSpec> moe;
  std::vector<int> end_tokens;
  std::map<std::string, size_t> bytes_by_format;
  size_t weight_bytes = 0;
  size_t active_bytes = 0;  // of the matrices that one token reads
  size_t kv_bytes_per_token = 0;
  bool has_weights = false;
  std::string why_not_on_gpu;  // from inspect(): empty if this build has GPU kernels that suit its shapes
  std::vector<std::string> warnings;
  size_t state_bytes = 0;     // that recurrent layers keep for each sequence, whatever its length
  bool has_mtp_head = false;  // which draft "mtp" can use
  size_t routed_bytes = 0;    // of all the routed experts' matrices
  std::map<int, size_t> kv_bytes_by_window;  // the parts of kv_bytes_per_token; window 0 keeps every token
  size_t host_bytes = 0;  // of n-gram tables, which stay on the host and are not among weight_bytes
};

// What each layer did with some tokens. An input has been through its norm, and an output has yet to join the
// residual stream.
struct Trace {
  // Each is [layers, tokens, hidden_size].
  std::vector<float> attention_input, attention_output, mlp_input, mlp_output;
  std::vector<int> experts;  // [tokens, MoE layers, top_k]
};

// Reads the config, and the tensors' headers if there are any. Throws if the model cannot run.
ModelInfo inspect(const std::filesystem::path& folder_or_config, std::optional<Format> quantize = {},
                  std::optional<Format> quantize_head = {});

// Any thread may submit, cancel, give masks, step, pause and read counters at any time. Nothing else, such as
// a refit or sleep, may overlap another call.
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
  size_t scratch_bytes() const;  // the device memory beyond weights and cache

  // Each prompt's tokens, in order. The end token is included.
  std::vector<std::vector<Generated>> generate(const std::vector<std::vector<int>>& prompts,
                                               const SamplingParams& params);

  // The same, a step at a time. Without drafts, step() gives at most one event for each request. It leaves
  // the device working on the next step. If it throws, every request is gone.
  int64_t submit(std::vector<int> prompt, const SamplingParams& params);
  std::vector<Generated> step();
  void cancel(int64_t request);  // with no further event
  bool busy() const;
  bool stalled()
      const;  // the last step() found nothing to do, and so will the next unless another call comes

  // For a masked request's next token. Bit t % 32 of word t / 32 allows token t; missing words allow none.
  void allow_tokens(int64_t request, std::span<const int32_t> mask);

  // Lets a masked request draw without masks, and so at full speed, until its output has this many tokens.
  void defer_masks(int64_t request, int tokens);

  // Returns the events of the step that was under way, and any aborts. Until resume(), step() does nothing,
  // new requests wait, and refits and sleep are allowed although requests are unfinished.
  std::vector<Generated> pause(Pause mode);
  void resume();
  void check_resume() const;  // throws what resume() would
  bool paused() const;

  // Empties the prefix cache, as every refit and sleep does.
  void flush_cache();

  EngineStats stats() const;

  // Row-major [MoE layers, experts]: how many tokens each expert has taken.
  std::vector<int64_t> expert_load(bool reset = false);

  // Row-major [tokens, vocab_size].
  std::vector<float> logits(const std::vector<int>& tokens);

  // Reads the tokens with generation's kernels, in steps of the given sizes, of which the last repeats: {n,
  // 1} is a prompt of n tokens, and then decoding. By default the steps are as large as the engine's.
  Trace trace(const std::vector<int>& tokens, std::vector<int> step_tokens = {});

  Refit refit(bool partial = false);
  void refit_from(const std::filesystem::path& folder, bool partial = false, const Progress& progress = {});
  // Dry runs of refit_from and Refit::load, which write nothing and so need no pause.
  void check_refit(const std::filesystem::path& folder) const;
  void check_bucket(std::span<const NamedTensor> bucket) const;
  int64_t weight_version() const;
  std::map<std::string, uint64_t> checksums() const;

  // Gives memory back and keeps its addresses. Dropped weights need a full refit after wake().
  void sleep(bool drop_weights = false);
  void park();  // as sleep(), and the weights wait in pinned host memory until wake()
  void wake(bool with_cache = true);

 private:
  friend struct DraftProbe;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace expertly
