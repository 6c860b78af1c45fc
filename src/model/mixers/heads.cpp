#include "model/mixers/heads.h"

#include <numeric>

namespace expertly {

Share share_of_heads(int heads, int width, int granule, int rank, int ranks) {
  return Share::of(heads, granule / std::gcd(granule, width), rank, ranks);
}

Heads Heads::of(const GqaSpec& whole, int granule, int rank, int ranks) {
  if (whole.qk_norm == GqaSpec::QkNorm::all_heads) return {{0, whole.heads}, {0, whole.kv_heads}};

  const int group = whole.heads / whole.kv_heads;
  const int sharers = whole.head_width % granule == 0 ? min(ranks / whole.kv_heads, group) : 1;
  if (sharers <= 1) {
    const Share keys = share_of_heads(whole.kv_heads, whole.head_width, granule, rank, ranks);
    return {keys.times(group), keys};
  }
  // Several ranks hold one KV head, and divide its queries.
  const int key = rank / sharers % whole.kv_heads;
  const Share own = Share::of(group, 1, rank, sharers);
  return {{key * group + own.first, own.count, sharers * whole.kv_heads}, {key, 1, whole.kv_heads}};
}

}  // namespace expertly
