#include "support/backend_test.h"

#include <algorithm>

#include "ops/backend.h"
#include "ops/encode.h"

#if EX_HAS_CUDA
#include "backends/gpu/backend.h"
#include "core/cuda_api.h"
#endif

namespace expertly::testing {

void BackendTest::SetUp() {
  backend_ = &cpu_backend();
  if (GetParam() == "cpu") return;
  if (const std::string reason = why_no_gpu(0); !reason.empty()) GTEST_SKIP() << reason;
  device_ = {0};
  entered_ = Runtime::of(device_).enter();
#if EX_HAS_CUDA
  const std::string& name = GetParam();
  const auto forced_form = [&](const auto& forms) {
    const auto* form = std::ranges::find_if(forms, [&](auto each) { return name.ends_with(name_of(each)); });
    return form == std::end(forms) ? std::nullopt : std::optional(*form);
  };
  if (name.starts_with("cuda")) {
    forced_ = std::make_unique<gpu::GpuBackend>(gpu::Kernels::of_cuda(forced_form(portable::kForms)));
  } else if (!is_hopper(device_)) {
    GTEST_SKIP() << "the GPU is not a Hopper";
  } else if (name.starts_with("mega")) {
    forced_ = std::make_unique<gpu::GpuBackend>(gpu::Kernels::of_mega(forced_form(hopper::kForms)));
  } else {
    forced_ = std::make_unique<gpu::GpuBackend>(gpu::Kernels::of_hopper(forced_form(hopper::kForms)));
  }
  backend_ = forced_.get();
#endif
}

const Backend& BackendTest::usual_backend() const {
  return !device_.is_gpu() ? cpu_backend() : backend().name() == "cuda" ? cuda_backend() : hopper_backend();
}

Vector BackendTest::random(size_t count, double deviation) {
  std::normal_distribution<float> normal(0, static_cast<float>(deviation));
  Vector values(count);
  for (double& value : values) value = static_cast<float>(bf16(normal(generator_)));
  return values;
}

// Each block is an allocation of its own, so that the sanitizers see its edges.
std::byte* BackendTest::allocate(size_t bytes, int fill) {
  void* block = nullptr;
  if (device_.is_gpu()) {
#if EX_HAS_CUDA
    EX_CUDA(cudaMalloc(&block, max<size_t>(bytes, 1)));
    allocations_.emplace_back(block, cudaFree);
    EX_CUDA(cudaMemset(block, fill, bytes));
#endif
  } else {
    constexpr std::align_val_t kAlignment{Carver::kAlignment};
    block = operator new(bytes, kAlignment);
    allocations_.emplace_back(block, [](void* owned) { operator delete(owned, kAlignment); });
    std::memset(block, fill, bytes);
  }
  return static_cast<std::byte*>(block);
}

void BackendTest::copy(void* to, const void* from, size_t bytes) const {
  Runtime::of(device_).copy(to, from, bytes, nullptr);
  Runtime::of(device_).synchronize(nullptr);
}

Weights BackendTest::place(const Weights& shape, bool with_bias) {
  Carver memory(allocate(shape.placed_bytes(with_bias), 0));
  return place_for(backend(), shape, memory, with_bias);
}

TestWeights BackendTest::decode(const Weights& weights) {
  std::vector<std::byte> bytes = download(weights.codes, weights.placed_bytes(weights.bias != nullptr));
  Carver memory(bytes.data());
  const Weights host = weights.place(memory, weights.bias != nullptr);

  TestWeights result{weights, std::vector<reference::Parts>(weights.experts)};
  for (int index = 0; index < weights.experts * weights.parts; ++index) {
    const Weights matrix = host.matrix(0, index);
    reference::Matrix& decoded = result.decoded[index / weights.parts].emplace_back(matrix.rows, matrix.cols);
    for (int i = 0; i < matrix.rows * matrix.cols; ++i)
      decoded.values.push_back(matrix.at(i / matrix.cols, i % matrix.cols));
    if (matrix.bias) decoded.bias.assign(matrix.bias, matrix.bias + matrix.rows);
  }
  return result;
}

TestWeights BackendTest::encode(const Weights& shape, const Vector& values, const Vector& bias) {
  const Weights weights = place(shape, !bias.empty());
  const int matrices = shape.experts * shape.parts;
  const float* floats = upload(cast_to<float>(values));
  float* amax = upload(std::vector<float>(matrices));
  for (int index = 0; index < matrices; ++index) {
    const Source source{floats + int64_t{index} * shape.rows * shape.cols, DType::f32, shape.cols};
    run_job(Measure{source, shape.rows, shape.cols, amax + index, {}});
    run_job(encode_job(source, weights.matrix(0, index), amax + index));
  }
  copy(weights.bias, cast_to<float>(bias).data(), bias.size() * sizeof(float));
  return decode(weights);
}

TestWeights BackendTest::random_weights(const Weights& shape, bool with_bias) {
  const size_t rows = static_cast<size_t>(shape.experts) * shape.parts * shape.rows;
  Vector values = random(rows * shape.cols, 1 / std::sqrt(shape.cols));
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t row = i / shape.cols;
    values[i] *=
        0.5 + static_cast<double>(mix_bits(row / 128 * 1000 + i % shape.cols / 128) % 8 + row % 3) / 6;
  }
  return encode(shape, values, with_bias ? random(rows, 0.5) : Vector{});
}

}  // namespace expertly::testing
