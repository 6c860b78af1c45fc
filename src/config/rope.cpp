#include "config/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"

namespace expertly {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr int kMaxWidth = 1 << 16;  // the tables here are made before any check of memory

std::string rope_type(const Json& rope) { return rope.text({"rope_type", "type"}, "default"); }

double yarn_magnitude(double factor, double strength) {
  return factor > 1 ? 1 + 0.1 * strength * std::log(factor) : 1;
}

double yarn_amplitude(const Json& rope, double factor) {
  const double own = rope.number("mscale", 0);
  const double all = rope.number("mscale_all_dim", 0);
  const double ratio = own != 0 && all != 0 ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                                            : yarn_magnitude(factor, 1);
  return rope.positive("attention_factor", ratio);
}

// How far each pair moves from its own frequency (0) to that over the factor (1).
std::vector<double> stretches(const Json& config, const Json& rope, int width, double theta) {
  const std::string type = rope_type(rope);
  std::vector<double> stretch(width / 2, type == "linear" ? 1 : 0);
  // Dynamic scaling changes nothing within max_position_embeddings, which is the longest context here.
  if (type == "default" || type == "dynamic" || type == "linear") return stretch;
  if (type != "yarn" && type != "llama3")
    rope.reject({"rope_type", "type"}, "default, linear, dynamic, yarn or llama3");

  const double trained = (rope.has("original_max_position_embeddings") ? rope : config)
                             .count({"original_max_position_embeddings", "max_position_embeddings"});
  if (type == "llama3") {
    const double few = rope.positive("low_freq_factor");
    const double many = rope.positive("high_freq_factor");
    for (int i = 0; i < width / 2; ++i) {
      const double turns = trained * std::pow(theta, -2.0 * i / width) / kTurn;
      stretch[i] = turns <= few ? 1 : turns >= many ? 0 : (many - turns) / (many - few);
    }
    return stretch;
  }
  const auto pair_with = [&](double turns) {
    return width * std::log(trained / (kTurn * turns)) / (2 * std::log(theta));
  };
  double first = pair_with(rope.positive("beta_fast", 32));
  double last = pair_with(rope.positive("beta_slow", 1));
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min<double>(last, width - 1);
  if (first == last) last += 0.001;
  for (int i = 0; i < width / 2; ++i) stretch[i] = std::clamp((i - first) / (last - first), 0.0, 1.0);
  return stretch;
}

const char* section_name(const Json& config) {
  return config.object("rope_scaling").keys().empty() ? "rope_parameters" : "rope_scaling";
}

}  // namespace

Json rope_parameters(const Json& config) { return config.object(section_name(config)); }

Json rope_parameters(const Json& config, const char* layer_type) {
  const Json all = rope_parameters(config);
  if (!all.keys().empty() && !all.has({"full_attention", "sliding_attention"}))
    config.reject(section_name(config), "divided into full_attention and sliding_attention for this family");
  return all.object(layer_type);
}

double rope_theta(const Json& config, double fallback) {
  return rope_parameters(config).positive(
      "rope_theta",
      config.object("rope_parameters").positive("rope_theta", config.positive("rope_theta", fallback)));
}

RopeSpec read_rope(const Json& config, const Json& rope, int width, double theta) {
  EX_CHECK(width <= kMaxWidth, "{}: {} elements of a head rotate, and the limit is {}", config.origin(),
           width, kMaxWidth);
  const std::vector<double> stretch = stretches(config, rope, width, theta);
  const double factor = rope_type(rope) == "default" ? 1 : rope.positive("factor");
  RopeSpec spec;
  for (int i = 0; i < width / 2; ++i) {
    spec.frequencies.push_back(
        static_cast<float>(std::pow(theta, -2.0 * i / width) * (1 - stretch[i] + stretch[i] / factor)));
  }
  if (!std::ranges::all_of(spec.frequencies, [](float frequency) { return std::isfinite(frequency); }))
    fail("{}: rope_theta {} and factor {} give frequencies that are not finite", config.origin(), theta,
         factor);
  if (rope_type(rope) == "yarn") spec.amplitude = static_cast<float>(yarn_amplitude(rope, factor));
  return spec;
}

double yarn_softmax_gain(const Json& config) {
  const Json rope = rope_parameters(config);
  if (rope_type(rope) == "default") return 1;
  return std::pow(yarn_magnitude(rope.positive("factor"), rope.number("mscale_all_dim", 0)), 2);
}

}  // namespace expertly
