// The single kernel against the chain of kernels, which the reference judges elsewhere.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/gpu/backend.h"
#include "backends/mega/counters.h"

namespace expertly::testing {
namespace {

constexpr int kExperts = 40;
constexpr int kHidden = 384;

class Mega : public BackendTest {
 protected:
  MlpOp random_mlp(Format format, int experts, int inner, const Activation& activation) {
    return {random_weights({format, experts, activation.gated() ? 2 : 1, inner, kHidden}).weights,
            random_weights({format, experts, 1, kHidden, inner}).weights, activation};
  }

  // With a gated shared expert.
  MoeOp layer_of(const MlpOp& routed, MlpOp shared, int tokens, bool weight_on_input = false, int top_k = 4) {
    const int experts = routed.up.experts;
    const size_t elements = static_cast<size_t>(tokens) * kHidden;
    const size_t pairs = static_cast<size_t>(tokens) * top_k;
    const bf16* x = upload(cast_to<bf16>(random(elements)));
    const RouteOp route{{top_k},
                        experts,
                        random_weights({Format::bf16_pair, 1, 1, experts + 1, kHidden}).weights,
                        nullptr,
                        nullptr,
                        tokens,
                        x,
                        unwritten<int>(pairs),
                        unwritten<float>(pairs),
                        unwritten<float>(tokens)};
    shared.tokens = tokens;
    shared.x = x;
    shared.y = unwritten<bf16>(elements);
    return {route,
            shared,
            {routed.up, routed.down, routed.activation, top_k, weight_on_input, tokens, x, route.ids,
             route.weights, unwritten<bf16>(elements), shared.y, route.shared_gate}};
  }

  // Reads the output, and spoils all that the layer wrote, so that the next run cannot lean on it.
  Vector take_output(const MoeOp& op) {
    const size_t elements = static_cast<size_t>(op.experts.tokens) * kHidden;
    Vector y = read(op.experts.y, elements);
    const std::vector<uint8_t> nans(elements * sizeof(bf16), 0xFF);
    for (bf16* written : {op.experts.y, op.shared->y}) copy(written, nans.data(), nans.size());
    copy(op.route->ids, nans.data(), op.experts.pairs() * sizeof(int));
    return y;
  }

  Vector output(const Backend& used, const MoeOp& op) {
    used.run(op, {nullptr, allocate(used.scratch_bytes(op))});
    return take_output(op);
  }
};

TEST_P(Mega, GivesTheBitsOfSeparateKernels) {
  for (const Format format : {Format::bf16, Format::fp8, Format::fp8_channel, Format::nvfp4, Format::mxfp4,
                              Format::mxfp4_fp8, Format::int4}) {
    const Activation activation =
        format == Format::fp8_channel ? Activation::relu2() : Activation::situ(4, 25);
    const MlpOp routed = random_mlp(format, kExperts, 160, activation);
    for (const Format shared_format : {format, Format::bf16, Format::fp8}) {
      const MlpOp shared = random_mlp(shared_format, 1, 288, activation);
      for (const int tokens : {1, 5, 300}) {
        SCOPED_TRACE(fmt::format("{} beside {}, {} tokens", name_of(format), name_of(shared_format), tokens));
        const MoeOp op = layer_of(routed, shared, tokens, shared_format == Format::fp8 && tokens == 5);
        ASSERT_TRUE(output(backend(), op) == output(hopper_backend(), op));
      }
    }
  }
}

TEST_P(Mega, ChoosesManyOfManyExperts) {
  for (const auto& [top_k, experts] : {std::pair{10, 512}, {22, 512}, {16, 896}}) {
    const MlpOp routed = random_mlp(Format::bf16, experts, 16, Activation::relu2());
    const MlpOp shared = random_mlp(Format::bf16, 1, 64, routed.activation);
    for (const int tokens : {1, 5, 70}) {
      const MoeOp op = layer_of(routed, shared, tokens, false, top_k);
      ASSERT_TRUE(output(backend(), op) == output(hopper_backend(), op))
          << top_k << ", " << tokens << " tokens";
    }
  }
}

// With 2,000 blocks, most cannot start until others have finished: as when other work holds some SMs.
TEST_P(Mega, FinishesOnAnyNumberOfBlocks) {
  const MlpOp routed = random_mlp(Format::fp8, kExperts, 256, Activation::swiglu(1));
  const MlpOp shared = random_mlp(Format::fp8, 1, 256, routed.activation);
  for (const int tokens : {1, 500}) {
    const MoeOp op = layer_of(routed, shared, tokens);
    const Vector expected = output(hopper_backend(), op);
    for (const int blocks : {1, 3, 2000})
      ASSERT_TRUE(output(gpu::GpuBackend(gpu::Kernels::of_mega({}, blocks)), op) == expected) << blocks;
  }
}

TEST_P(Mega, LeavesAGraphsCountersReadyForTheNextLaunch) {
  const MlpOp routed = random_mlp(Format::fp8, kExperts, 256, Activation::swiglu());
  const MlpOp shared = random_mlp(Format::bf16, 1, 128, routed.activation);
  const std::vector<MoeOp> ops = {layer_of(routed, shared, 1), layer_of(routed, shared, 60),
                                  layer_of(routed, shared, 2)};
  std::vector<Vector> expected;
  expected.reserve(ops.size());
  for (const MoeOp& op : ops) expected.push_back(output(hopper_backend(), op));

  const Runtime& runtime = Runtime::of(device_);
  const Handle stream = runtime.create_stream();
  std::byte* scratch = allocate(backend().scratch_bytes(ops[1]));
  runtime.synchronize_all();
  std::vector<std::function<void()>> graphs;  // kept, so that the sets of counters run out
  for (int round = 0; round < mega::kLentSets / 2 + 12; ++round) {
    graphs.push_back(runtime.capture(stream.get(), [&] {
      for (const MoeOp& op : ops) backend().run(op, {stream.get(), scratch});
    }));
    for (int replay = 0; replay <= round % 3; ++replay) graphs.back()();
    runtime.synchronize(stream.get());
    for (size_t i = 0; i < ops.size(); ++i) ASSERT_TRUE(take_output(ops[i]) == expected[i]) << round;
  }
}

INSTANTIATE_TEST_SUITE_P(, Mega, ::testing::Values("mega_streaming", "mega_medium"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
