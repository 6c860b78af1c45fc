#pragma once

#include "backends/cuda/tiling.h"
#include "backends/hopper/tiling.h"
#include "ops/backend.h"

namespace expertly::gpu {

// The kernels that a GPU backend may use. Each operation takes the first of them that suits it, in this
// order.
struct Kernels {
  enum class Mega : uint8_t { never, for_few_tokens, always };

  std::string_view name;
  bool gemv = false;        // the kernels for a few tokens (few_tokens.h), and the narrow GEMM
  Mega mega = Mega::never;  // a whole MoE block; `always` puts it before gemv
  bool hopper = false;      // kernels on TMA and wgmma, rather than the portable ones

  // Tests and benchmarks may fix these.
  std::optional<portable::Form> portable_form{};
  std::optional<hopper::Form> hopper_form{};
  std::optional<int> mega_blocks{};
  std::optional<int> narrow_blocks{};

  static Kernels of_cuda(std::optional<portable::Form> form = {}) {
    return {.name = "cuda", .portable_form = form};
  }

  static Kernels of_hopper(std::optional<hopper::Form> form = {}) {
    return {.name = "hopper", .gemv = !form, .hopper = true, .hopper_form = form};
  }

  static Kernels of_mega(std::optional<hopper::Form> form = {}, std::optional<int> blocks = {}) {
    return {.name = "mega",
            .gemv = !form,
            .mega = Mega::always,
            .hopper = true,
            .hopper_form = form,
            .mega_blocks = blocks};
  }

  // One kernel saves the time between kernels, which matters only while the GEMMs are short.
  static Kernels fastest() {
    return {.name = "hopper+mega", .gemv = true, .mega = Mega::for_few_tokens, .hopper = true};
  }
};

class GpuBackend final : public Backend {
 public:
  using Backend::scratch_bytes;
  using Backend::why_not;

  explicit GpuBackend(const Kernels& kernels) : kernels_(kernels) {}

  std::string_view name() const override { return kernels_.name; }
  std::string why_not(const Op& any) const override;
  bool scatters(Format format) const override { return format == Format::nvfp4 || format == Format::mxfp4; }
  bool reaches_peers() const override { return kernels_.mega == Kernels::Mega::always; }
  size_t scratch_bytes(const Op& any) const override;
  void launch(std::span<const Instruction> instructions, Stream stream) const override;

 private:
  Kernels kernels_;
};

}  // namespace expertly::gpu
