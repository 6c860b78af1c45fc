// Experts that read a framework's own tensors.
#include "core/check.h"
#include "moe/backends.h"
#include "moe/call.h"

namespace expertly {
namespace {

Weights borrow(const char* name, const Tensor& tensor, const std::optional<Tensor>& bias, int parts) {
  const Shape& shape = tensor.shape;
  EX_CHECK(shape.size() == 3 && tensor.size() > 0 && shape[1] % parts == 0 &&
               max(shape[1], shape[2]) <= Json::kMaxCount,
           "{} has shape {}, and must be [experts, {}rows, columns]", name, shape, parts > 1 ? "2 * " : "");
  EX_CHECK(is_wide_float(tensor.dtype), "{} has dtype {}, and must be bfloat16, float16 or float32", name,
           name_of(tensor.dtype));
  EX_CHECK(tensor.contiguous(), "{} must be contiguous", name);
  EX_CHECK(!tensor.device.is_gpu() || reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0,
           "{} must be aligned to 16 bytes", name);
  EX_CHECK(!bias || (bias->shape == Shape({shape[0], shape[1]}) && bias->dtype == DType::f32 &&
                     bias->contiguous() && bias->device == tensor.device),
           "{}'s bias must be contiguous float32 of shape [{}, {}] on {}", name, shape[0], shape[1],
           tensor.device.name());
  const Weights weights{plain_format(tensor.dtype),
                        static_cast<int>(min<int64_t>(shape[0], Json::kMaxCount)),
                        parts,
                        static_cast<int>(shape[1] / parts),
                        static_cast<int>(shape[2]),
                        static_cast<std::byte*>(tensor.data),
                        nullptr,
                        bias ? static_cast<float*>(bias->data) : nullptr};
  const Backend& backend = choose_backend("auto", tensor.device);
  const std::string why_not = backend.why_not(weights);
  EX_CHECK(why_not.empty(), "the {} backend cannot run {}: {}", backend.name(), name, why_not);
  return weights;
}

ExpertsOp describe(const BorrowedExperts& experts, int64_t tokens, int64_t top_k) {
  experts.activation.validate();
  ExpertsOp op{borrow("gate_up", experts.gate_up, experts.gate_up_bias, experts.activation.gated() ? 2 : 1),
               borrow("down", experts.down, experts.down_bias, 1), experts.activation,
               static_cast<int>(top_k)};
  EX_CHECK(op.down.experts == op.up.experts && op.down.rows == op.up.cols && op.down.cols == op.up.rows,
           "down has shape {}, and with gate_up's {} must be [{}, {}, {}]", experts.down.shape,
           experts.gate_up.shape, op.up.experts, op.up.cols, op.up.rows);
  EX_CHECK(experts.down.device == experts.gate_up.device, "gate_up is on {} and down on {}",
           experts.gate_up.device.name(), experts.down.device.name());
  EX_CHECK(op.up.experts <= Routing::kMaxExperts, "there are {} experts, and the limit is {}", op.up.experts,
           Routing::kMaxExperts);
  EX_CHECK(top_k >= 1 && top_k <= Routing::kMaxTopK, "top_k is {}, and must be 1 to {}", top_k,
           Routing::kMaxTopK);
  op.tokens = Call::checked_tokens(tokens, op.top_k);
  return op;
}

}  // namespace

size_t BorrowedExperts::scratch_bytes(int64_t max_tokens, int top_k) const {
  const ExpertsOp op = describe(*this, max_tokens, top_k);
  return Call::scratch_bytes(op.tokens, op.up.cols) +
         choose_backend("auto", gate_up.device).scratch_bytes(op);
}

void BorrowedExperts::run(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
                          Workspace workspace) const {
  EX_CHECK(ids.shape.size() == 2, "ids has shape {}, and must be [tokens, top_k]", ids.shape);
  ExpertsOp op = describe(*this, ids.shape[0], ids.shape[1]);
  const Device device = Device::parse(gate_up.device.name());
  const Backend& backend = choose_backend("auto", device);
  const Call call(backend, device, x, op.up.cols);
  const Choices choices = call.choices(ids, weights, op.top_k);
  call.run(&y, workspace, scratch_bytes(op.tokens, op.top_k),
           [&](Program& program, const bf16* in, bf16* out) {
             op.x = in;
             op.y = out;
             op.ids = choices.ids;
             op.weights = choices.weights;
             program.add(op);
           });
}

}  // namespace expertly
