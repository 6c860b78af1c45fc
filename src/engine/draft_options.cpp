#include "engine/draft_options.h"

#include "core/check.h"

namespace expertly {
namespace {

double bytes_of(const Weights& weights) { return static_cast<double>(weights.bytes_of_rows(weights.rows)); }

// Finds the entries that an indexer chooses among, by listing a step with no memory behind it.
void count_sparse_attention(StepCosts& costs, const Decoder& decoder) {
  const Batch batch{.tokens = 1, .sequences = 1, .decoding = 1, .max_length = 1};
  Program program;
  decoder.emit(program, {.tokens = 1,
                         .sequence_count = 1,
                         .caches = std::vector(decoder.caches().size(), CacheView{.batch = batch})});
  for (const Instruction& instruction : program.instructions()) {
    const auto* op = std::get_if<SparseAttentionOp>(&instruction.op);
    if (!op || !op->selection.chosen) continue;
    const KvCache& cache = op->attention.cache;
    const double bytes = 1.0 * cache.heads * cache.entry_bytes() / op->pooled.block();
    costs.kv_bytes_per_token -= bytes;
    costs.sparse_bytes_per_token += bytes;
    costs.sparse_tokens = op->selection.budget << op->selection.block_bits;
  }
}

StepCosts costs_of(const Decoder& decoder, const SlotTable& table, Device device) {
  // These are fitted to what bench/drafts.py measures on an H200.
  constexpr double kGpuLayerLatency = 60e6, kGpuRidgeTokens = 35;
  constexpr double kCpuRidgeTokens = 6;
  const ModelSpec& spec = decoder.spec();
  StepCosts costs{.expert_share = static_cast<double>(spec.moe.routing.top_k) /
                                  max(spec.moe.num_experts, spec.moe.routing.top_k),
                  .layers = static_cast<int>(spec.layers.size()),
                  .layer_latency = device.is_gpu() ? kGpuLayerLatency : 0,
                  .ridge_tokens = device.is_gpu() ? kGpuRidgeTokens : kCpuRidgeTokens};
  if (const DraftModel* draft = decoder.draft()) {
    costs.draft_bytes = bytes_of(draft->traits().output_head);
    costs.draft_layers = draft->traits().layers + 1;  // its projection, output head and sampler count as one
    costs.drafts_by_block = draft->traits().mask_token.has_value();
  }
  costs.dense_bytes = bytes_of(decoder.output_head());
  for (const Slot& slot : table.slots()) {
    if (slot.is_vector() || slot.module.ends_with("lm_head") || slot.module.ends_with("embed_tokens"))
      continue;
    const bool routed = slot.module.find(".experts.") != std::string::npos;
    if (slot.drafts) {
      costs.draft_bytes += bytes_of(slot.weights) * (routed ? costs.expert_share : 1);
    } else {
      (routed ? costs.expert_bytes : costs.dense_bytes) += bytes_of(slot.weights);
    }
  }
  for (const CacheSpec& cache : decoder.caches()) {
    const auto bytes = static_cast<double>(cache.page_bytes());
    if (cache.keep == CacheSpec::Keep::state) costs.state_bytes += bytes;
    if (cache.keep == CacheSpec::Keep::history) costs.kv_bytes_per_token += bytes / kPageTokens;
  }
  count_sparse_attention(costs, decoder);
  return costs;
}

}  // namespace

DraftSpec draft_to_load(const ModelSpec& spec, std::vector<Incoming>& tensors, const LlmOptions& options) {
  const std::string& draft = options.draft;
  EX_CHECK(!draft.empty() || !options.draft_tokens, "draft_tokens needs a draft");
  if (draft.empty() || draft == "lookup") return {};
  if (draft == "mtp") return require_mtp(spec, tensors);
  std::error_code ignored;
  EX_CHECK(std::filesystem::is_directory(draft, ignored),
           "unknown draft '{}': use mtp, lookup, or the folder of an EAGLE-3 or DFlash draft", draft);
  return read_draft(draft, spec, options.random_weights ? nullptr : &tensors);
}

int most_drafts(const Decoder& decoder, const LlmOptions& options) {
  if (options.draft.empty()) return 0;
  const DraftModel::Traits traits = decoder.draft() ? decoder.draft()->traits() : DraftModel::Traits{};
  // A block costs about the same whatever its size, so its whole size is on offer.
  const int drafts =
      options.draft_tokens.value_or(traits.mask_token ? traits.most_drafts : DraftPolicy::kMaxChosen);
  EX_CHECK(drafts >= 1 && drafts <= traits.most_drafts, "draft_tokens is {}, and must be 1 to {}", drafts,
           traits.most_drafts);
  return drafts;
}

Drafting plan_drafting(const Decoder& decoder, const SlotTable& table, Device device,
                       const LlmOptions& options) {
  if (options.draft.empty()) return {.count = 0};
  return {options.draft_tokens, costs_of(decoder, table, device), options.draft == "lookup"};
}

void agree_on(StepCosts& costs, const Ranks& ranks) {
  for (double* bytes : {&costs.dense_bytes, &costs.expert_bytes, &costs.state_bytes,
                        &costs.kv_bytes_per_token, &costs.sparse_bytes_per_token, &costs.draft_bytes})
    *bytes = static_cast<double>(ranks.all_min(static_cast<int64_t>(*bytes)));
}

}  // namespace expertly
