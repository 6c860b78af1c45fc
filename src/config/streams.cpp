// What configs say of wide residuals, and of the n-gram embedding that adds to one.
#include <algorithm>

#include "config/readers.h"
#include "core/check.h"

namespace expertly::readers {
namespace {

void require_streams(const Json& config, const char* key, const ModelSpec& spec) {
  if (config.count(key, Streams::kCount) != Streams::kCount) config.reject(key, "4");
  if (spec.hidden_size % 16 != 0 || spec.hidden_size > Json::kMaxCount / 64)
    config.reject("hidden_size", "a multiple of 16, up to 262144");
}

int64_t prime_from(int64_t number) {
  const auto is_prime = [&] {
    for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
      if (number % divisor == 0) return false;
    }
    return number > 1;
  };
  while (!is_prime()) ++number;
  return number;
}

// Odd, and so small that an id times one fits in an int64. They are the outputs of splitmix64.
void draw_multipliers(NgramHash& hash, uint64_t seed, int vocab_size) {
  constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;
  const uint64_t bound = INT64_MAX / vocab_size / 2;
  for (int i = 0; i < hash.order; ++i)
    hash.multipliers[i] = static_cast<int64_t>(2 * (mix_bits(seed + kGamma * (i + 1)) % bound) + 1);
}

// These may be above the largest count.
int64_t large_count(const Json& config, const char* key, int64_t fallback, int64_t least) {
  const std::vector<int64_t> given = config.integers(key);
  if (given.size() > 1 || (given.size() == 1 && (given[0] < least || given[0] > INT32_MAX)))
    config.reject(key, fmt::format("an integer from {} to {}", least, INT32_MAX));
  return given.empty() ? fallback : given[0];
}

// Without its hash's multipliers and sizes.
NgramSpec read_ngram_shape(const Json& config, const Family& family, const ModelSpec& spec) {
  NgramSpec ngram{
      .hash = {.order = config.count("ngram_size", 3, 2), .heads_each = config.count("heads_per_ngram", 8)},
      .width = config.count("ple_embed_dim", spec.hidden_size),
      .taps = config.count("ple_conv_kernel_size", 4, 2),
      .shards = config.count("split_ngram_parts", 512),
      .eps = norm_eps(config, family)};
  NgramHash& hash = ngram.hash;
  if (hash.order > NgramHash::kMaxOrder) config.reject("ngram_size", "at most 4");
  if (hash.heads() > NgramHash::kMaxHeads) config.reject("heads_per_ngram", "smaller: 32 heads are the most");
  if (ngram.width % (8 * hash.heads()) != 0) config.reject("ple_embed_dim", "a multiple of 8 for each head");
  if (ngram.taps > 8) config.reject("ple_conv_kernel_size", "at most 8");
  if (ngram.shards > 4096) config.reject("split_ngram_parts", "at most 4096");
  const std::vector<int64_t> ends = config.integers("eos_token_id");
  if (ends.empty() || ends[0] < 0 || ends[0] >= spec.vocab_size)
    config.reject("eos_token_id", "in the vocabulary, since n-grams end at it");
  hash.end_token = static_cast<int>(ends[0]);
  return ngram;
}

// The heads' sizes are successive primes, which go on from one layer's table to the next.
void read_ngrams(const Json& config, const Family& family, ModelSpec& spec) {
  std::vector<int64_t> layers = config.integers("ple_layer_ids");
  if (layers.empty()) return;
  std::ranges::sort(layers);
  layers.erase(std::ranges::unique(layers).begin(), layers.end());
  if (layers.front() < 1 || layers.back() > std::ssize(spec.layers))
    config.reject("ple_layer_ids", "layers of the model, counted from 1");

  NgramSpec ngram = read_ngram_shape(config, family, spec);
  const int granule = config.count("make_ngram_vocab_size_divisible_by", 128);
  int64_t size = large_count(config, "ngram_vocab_size_base", 20'000'000, 1) - 1;
  uint64_t seed = large_count(config, "seed", 1234, 0);
  for (const int64_t layer : layers) {
    constexpr int kSeedStep = 10007;
    draw_multipliers(ngram.hash, seed, spec.vocab_size);
    seed += kSeedStep;
    for (int head = 0; head < ngram.hash.heads(); ++head) {
      size = prime_from(size + 1);
      const int64_t end = ngram.hash.starts[head] + size;
      if (end + granule > INT32_MAX / 2) config.reject("ngram_vocab_size_base", "smaller");
      ngram.hash.starts[head + 1] = static_cast<int>(end);
    }
    ngram.rows = round_up(ngram.hash.starts[ngram.hash.heads()], granule);
    spec.layers[layer - 1].ngram = ngram;
  }
}

}  // namespace

void read_hyper_connections(const Json& config, const Family& family, ModelSpec& spec,
                            HyperSpec::Ending ending) {
  constexpr int kMaxRounds = 1000;
  require_streams(config, "hc_mult", spec);
  const HyperSpec hyper{.eps = norm_eps(config, family),
                        .floor = real(config.positive("hc_eps", 1e-6)),
                        .sinkhorn_rounds = config.count("hc_sinkhorn_iters", 20),
                        .ending = ending};
  if (hyper.sinkhorn_rounds > kMaxRounds) config.reject("hc_sinkhorn_iters", "at most 1000");
  for (LayerSpec& layer : spec.layers) layer.residual = hyper;
}

void read_gated_residual(const Json& config, const Family& family, ModelSpec& spec) {
  require_streams(config, "hc_count", spec);
  const GatedResidualSpec gated{.eps = norm_eps(config, family), .rank = config.count("hc_lowrank", 320)};
  for (LayerSpec& layer : spec.layers) layer.residual = gated;
  read_ngrams(config, family, spec);
}

}  // namespace expertly::readers
