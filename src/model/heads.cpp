#include "model/heads.h"

#include <numeric>

namespace expertly {

Heads Heads::of(const AttentionSpec& whole, int granule, int rank, int ranks) {
  // The fewest heads of this width that fill whole granules.
  const auto unit = [&](int width) { return granule / std::gcd(granule, width); };
  if (const auto& latent = whole.latent) {
    const int width = std::gcd(whole.head_width, std::gcd(latent->nope_width, latent->value_width));
    const Share heads = Share::of(whole.heads, unit(width), rank, ranks);
    return {heads, heads};
  }
  if (whole.qk_norm == AttentionSpec::QkNorm::all_heads) return {{0, whole.heads}, {0, whole.kv_heads}};

  const int group = whole.heads / whole.kv_heads;
  const int sharers = unit(whole.head_width) == 1 ? min(ranks / whole.kv_heads, group) : 1;
  if (sharers <= 1) {
    const Share keys = Share::of(whole.kv_heads, unit(whole.head_width), rank, ranks);
    return {keys.times(group), keys};
  }
  // Several ranks hold one KV head, and divide its queries.
  const int key = rank / sharers % whole.kv_heads;
  const Share own = Share::of(group, 1, rank, sharers);
  return {{key * group + own.first, own.count, sharers * whole.kv_heads}, {key, 1, whole.kv_heads}};
}

// Layers share the cache's shape, and so one split.
Heads Heads::of(const Layout& layout, const ModelSpec& model) {
  const Ranks& ranks = layout.ranks();
  const std::vector<std::string> cut = model.attention.latent
                                           ? std::vector<std::string>{"q_proj", "q_b_proj", "kv_b_proj"}
                                           : std::vector<std::string>{"q_proj", "k_proj", "v_proj"};
  int granule = 1;
  for (size_t layer = 0; layer < model.layers.size() && ranks.size() > 1; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".self_attn.";
    granule = max(granule, layout.granule(prefix + "o_proj"));
    for (const std::string& name : cut) granule = max(granule, layout.granule(prefix + name));
  }
  return of(model.attention, granule, ranks.rank(), ranks.size());
}

ModelSpec Heads::narrowed(ModelSpec model) const {
  model.attention.heads = queries.count;
  if (!model.attention.latent) model.attention.kv_heads = keys.count;
  return model;
}

void Heads::locate(SlotTable& table, const std::string& prefix, const AttentionSpec& whole) const {
  if (queries.parts == 1) return;
  const auto& latent = whole.latent;
  const auto rows = [&](const char* name, const Share& own, int heads, int width) {
    table.cut_rows(prefix + name, own.first * width, heads * width);
  };
  rows(latent && latent->query_rank > 0 ? "q_b_proj" : "q_proj", queries, whole.heads, whole.head_width);
  if (latent) {
    rows("kv_b_proj", queries, whole.heads, latent->nope_width + latent->value_width);
  } else {
    rows("k_proj", keys, whole.kv_heads, whole.head_width);
    rows("v_proj", keys, whole.kv_heads, whole.head_width);
  }
  const int output = latent ? latent->value_width : whole.head_width;
  table.cut_cols(prefix + "o_proj", queries.first * output, whole.heads * output);
  if (whole.sinks) table.cut_cols(prefix + "sinks", queries.first, whole.heads);
}

}  // namespace expertly
