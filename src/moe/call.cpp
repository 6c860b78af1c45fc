#include "moe/call.h"

#include "core/check.h"

namespace expertly {
namespace {

bool is_native(const Tensor& tensor) {
  return tensor.dtype == DType::bf16 && tensor.contiguous() &&
         reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

}  // namespace

size_t Call::scratch_bytes(int tokens, int width) {
  return round_up(sizeof(bf16) * tokens * width, Carver::kAlignment);
}

int Call::checked_tokens(int64_t tokens, int top_k) {
  EX_CHECK(tokens >= 0 && tokens <= kMaxPairs / top_k,
           "the number of tokens is {}, and with top_k {} must be 0 to {}", tokens, top_k, kMaxPairs / top_k);
  return static_cast<int>(tokens);
}

Call::Call(const Backend& backend, Device device, const Tensor& x, int width, bool even_if_empty)
    : backend_(backend), device_(device), x_(x), width_(width), even_if_empty_(even_if_empty) {
  EX_CHECK(x.shape.size() == 2, "x has shape {}, and must be [tokens, {}]", x.shape, width);
  tokens_ = checked_tokens(x.shape[0], 1);
  check("x", x, width, {});
}

void Call::check(const char* name, const Tensor& tensor, int width, std::optional<DType> dtype) const {
  EX_CHECK(tensor.shape == Shape({tokens_, width}), "{} has shape {}, and must be [{}, {}]", name,
           tensor.shape, tokens_, width);
  EX_CHECK(dtype ? tensor.dtype == *dtype : is_wide_float(tensor.dtype), "{} has dtype {}, and must be {}",
           name, name_of(tensor.dtype), dtype ? name_of(*dtype) : "float32, float16 or bfloat16");
  EX_CHECK(tensor.device == device_, "{} is on device {}, and the layer is on {}", name, tensor.device.name(),
           device_.name());
  EX_CHECK(tensor.data || tokens_ == 0, "{} has no data", name);
  EX_CHECK(&tensor == &x_ || tensor.contiguous(), "{} must be contiguous", name);
}

Choices Call::choices(const Tensor& ids, const Tensor& weights, int top_k) const {
  check("ids", ids, top_k, DType::i32);
  check("weights", weights, top_k, DType::f32);
  return {static_cast<int*>(ids.data), static_cast<float*>(weights.data)};
}

void Call::run(const Tensor* y, Workspace workspace, size_t needed,
               const std::function<void(Program&, const bf16*, bf16*)>& emit) const {
  if (y) check("out", *y, width_, x_.dtype);
  EX_CHECK(!y || y->contiguous(), "out must be contiguous");
  if (tokens_ == 0 && !even_if_empty_) return;
  EX_CHECK(workspace.data && workspace.bytes >= needed, "the scratch has {} bytes, and {} tokens need {}",
           workspace.bytes, tokens_, needed);
  EX_CHECK(reinterpret_cast<uintptr_t>(workspace.data) % Carver::kAlignment == 0,
           "the scratch must be aligned to {} bytes", Carver::kAlignment);

  Program program(static_cast<std::byte*>(workspace.data));
  bf16* rows = program.buffers().take<bf16>(static_cast<size_t>(tokens_) * width_);
  if (!is_native(x_))
    program.add(Convert{{x_.data, x_.dtype, x_.stride(0), x_.stride(1)}, tokens_, width_, rows, DType::bf16});
  const bool direct = !y || is_native(*y);
  emit(program, is_native(x_) ? static_cast<const bf16*>(x_.data) : rows,
       y && direct ? static_cast<bf16*>(y->data) : rows);
  if (!direct) program.add(Convert{{rows, DType::bf16, width_}, tokens_, width_, y->data, y->dtype});
  const Handle entered = Runtime::of(device_).enter();
  backend_.run(program, workspace.stream);
}

}  // namespace expertly
