// Hyper-connections around two blocks and at the model's end, from named tensors, against float64.
#include <array>
#include <cmath>
#include <map>

#include "model/residual.h"
#include "support/backend_test.h"
#include "weights/store.h"

namespace expertly::testing {
namespace {

constexpr int kStreams = 4;
constexpr double kEps = 1e-3, kFloor = 0.01;  // large enough to matter
constexpr int kRounds = 3;

using StreamRows = std::array<Vector, kStreams>;

struct Connection {
  Vector fn, base, scale, gain;

  double logit(const StreamRows& streams, int row) const {
    Vector all;
    for (const Vector& stream : streams) append(all, stream);
    all = reference::rms_norm(all, Vector(all.size(), 1), kEps);
    double sum = 0;
    for (size_t i = 0; i < all.size(); ++i) sum += all[i] * fn[row * all.size() + i];
    return sum * scale[std::min(row / kStreams, 2)] + base[row];
  }
  double gate(const StreamRows& streams, int row) const { return 1 / (1 + std::exp(-logit(streams, row))); }

  Vector input(const StreamRows& streams) const {
    Vector x(gain.size());
    for (int i = 0; i < kStreams; ++i) {
      const double share = fn.empty() ? 1.0 / kStreams : gate(streams, i) + kFloor;
      for (size_t col = 0; col < x.size(); ++col) x[col] += share * streams[i][col];
    }
    return reference::rms_norm(x, gain, kEps);
  }

  StreamRows after(const StreamRows& streams, const Vector& y) const {
    std::array<std::array<double, kStreams>, kStreams> m{};
    const auto normalize = [&](bool rows, double floor) {
      for (int i = 0; i < kStreams; ++i) {
        double sum = floor;
        for (int j = 0; j < kStreams; ++j) sum += rows ? m[i][j] : m[j][i];
        for (int j = 0; j < kStreams; ++j) (rows ? m[i][j] : m[j][i]) /= sum;
      }
    };
    for (int i = 0; i < kStreams * kStreams; ++i)
      m[i / kStreams][i % kStreams] = std::exp(logit(streams, 2 * kStreams + i));
    normalize(true, 0);
    for (int i = 0; i < kStreams * kStreams; ++i) m[i / kStreams][i % kStreams] += kFloor;
    normalize(false, kFloor);
    for (int round = 1; round < kRounds; ++round) {
      normalize(true, kFloor);
      normalize(false, kFloor);
    }
    StreamRows next;
    for (int j = 0; j < kStreams; ++j) {
      const double weight = 2 * gate(streams, kStreams + j);
      for (size_t col = 0; col < y.size(); ++col) {
        double& value = next[j].emplace_back(weight * y[col]);
        for (int i = 0; i < kStreams; ++i) value += m[i][j] * streams[i][col];
      }
    }
    return next;
  }
};

class HyperConnections : public BackendTest {
 protected:
  // `stems` begin the names of each site's fn, base and scale. With no third, the streams' mean ends the
  // model.
  void check(int width, const std::vector<std::string>& stems) {
    const HyperSpec spec{kEps, kFloor, kRounds,
                         stems.size() == 3 ? HyperSpec::Ending::weighted : HyperSpec::Ending::mean};
    const ModelSpec model{.hidden_size = width};
    residuals_.resize(3);
    WeightStore store(device_, backend(), FormatChooser({}, {}), [&](Layout& layout) {
      for (int site = 0; site < 3; ++site) {
        residuals_[site] = Residual::make(layout, site < 2 ? "model.layers.0." : "model.",
                                          static_cast<Residual::Site>(site), model, spec);
      }
    });
    const std::array<Connection, 3> sites = load(store, width, stems);

    const std::vector<int> ids = {3, 0, 2};
    constexpr int64_t kTokens = 35;
    const Vector table = random(size_t{4} * width), outputs = random(2 * kTokens * width);
    std::vector<int> tokens(kTokens);
    for (int t = 0; t < kTokens; ++t) tokens[t] = ids[t % 3];
    const auto all = inputs(tokens, table, outputs, width);
    for (int64_t t = 0; t < kTokens; ++t) {
      StreamRows streams;
      streams.fill(slice(table, int64_t{tokens[t]} * width, width));
      for (int site = 0; site < 3; ++site) {
        EXPECT_LT(reference::relative_error(slice(all[site], t * width, width), sites[site].input(streams)),
                  0.005)
            << "token " << t << " at site " << site;
        if (site < 2)
          streams = sites[site].after(streams, slice(outputs, (site * kTokens + t) * width, width));
      }
    }

    Vector first_outputs = slice(outputs, 0, width);
    append(first_outputs, slice(outputs, kTokens * width, width));
    EXPECT_EQ(inputs({tokens[0]}, table, first_outputs, width)[2], slice(all[2], 0, width));
  }

 private:
  std::array<Connection, 3> load(WeightStore& store, int width, const std::vector<std::string>& stems) {
    std::vector<NamedTensor> tensors;
    std::map<std::string, std::vector<float>> memory;
    const auto draw = [&](const std::string& name, int64_t rows, int64_t cols, double deviation) {
      Vector values = random(rows * cols, deviation);
      for (double& value : values) value = static_cast<float>(value * 1.003);  // more bits than BF16 has
      tensors.push_back({name, {(memory[name] = cast_to<float>(values)).data(), DType::f32, {rows, cols}}});
      return values;
    };
    const std::array norms = {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"};
    std::array<Connection, 3> sites;
    for (size_t site = 0; site < 3; ++site) {
      sites[site].gain = draw(std::string("model.") + norms[site] + ".weight", 1, width, 1);
      if (site >= stems.size()) continue;
      const int rows = site < 2 ? kStreams * (2 + kStreams) : kStreams;
      sites[site].fn = draw(stems[site] + "fn", rows, int64_t{kStreams} * width, 0.5 / std::sqrt(width));
      sites[site].base = draw(stems[site] + "base", 1, rows, 1);
      sites[site].scale = draw(stems[site] + "scale", 1, site < 2 ? 3 : 1, 1);
    }
    store.replace(as_incoming(tensors), false);
    return sites;
  }

  // What each site reads, when the blocks give these outputs.
  std::array<Vector, 3> inputs(const std::vector<int>& ids, const Vector& table, const Vector& outputs,
                               int width) {
    const size_t size = ids.size() * width;
    const int* order = upload(ids);
    const bf16 *rows = upload(cast_to<bf16>(table)), *y = upload(cast_to<bf16>(outputs));
    bf16* x = unwritten<bf16>(3 * size);
    const auto listed = [&](std::byte* scratch) {
      Program program(scratch);
      ResidualStream stream(program, static_cast<int>(ids.size()), order, rows, width);
      for (size_t site = 0; site < 3; ++site) {
        residuals_[site]->read(program, stream, x + site * size);
        if (site < 2) residuals_[site]->write(program, stream, y + site * size);
      }
      return program;
    };
    backend().run(listed(allocate(backend().scratch_bytes(listed(nullptr)))), nullptr);
    return {read(x, size), read(x + size, size), read(x + 2 * size, size)};
  }

  std::vector<std::unique_ptr<Residual>> residuals_;
};

TEST_P(HyperConnections, MatchFloat64ByDeepSeeksNames) {
  check(4096, {"layers.0.hc_attn_", "layers.0.hc_ffn_", "hc_head_"});
}

TEST_P(HyperConnections, MatchFloat64ByTheNamesInTransformers) {
  check(80, {"model.layers.0.attn_hc.", "model.layers.0.ffn_hc.", "model.hc_head.hc_"});
}

TEST_P(HyperConnections, MayEndInTheMeanOfTheStreams) {
  check(160, {"model.language_model.layers.0.hc_attn_", "model.language_model.layers.0.hc_ffn_"});
}

EX_ON_EVERY_BACKEND(HyperConnections);

}  // namespace
}  // namespace expertly::testing
