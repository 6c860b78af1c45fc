// Attention alone, for its benchmark.
#include "bindings.h"
#include "core/check.h"
#include "core/memory.h"
#include "moe/backends.h"

namespace expertly::python {
namespace {

// The last tokens of some sequences of one length. Python keeps the tensors alive.
class AttentionCall {
 public:
  // The shapes are [sequences, tokens, heads, width], [pages, KV heads, kPageTokens, width], and as the
  // first. An FP8 cache is bytes, and its last axis counts an entry's scales too.
  AttentionCall(const Tensor& queries, const Tensor& cache, const Tensor& y, const std::vector<int>& pages,
                int length, float scale)
      : device_(queries.device), backend_(choose_backend("auto", device_)) {
    const bool fp8 = cache.dtype == DType::u8;
    for (const Tensor* tensor : {&queries, &y}) check(*tensor);
    check(cache, fp8 ? DType::u8 : DType::bf16);
    const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.shape[axis]); };
    const int width = size(cache, 3) - (fp8 ? entry_bytes(DType::u8, 0) : 0);
    op_ = {.batch = describe(size(queries, 0), size(queries, 1), length, pages),
           .cache = {cache.data, size(cache, 1), width, size(cache, 0), cache.dtype, size(y, 3)},
           .heads = size(queries, 2),
           .key_width = size(queries, 3),
           .value_column = width - size(queries, 3),
           .value_width = size(y, 3),
           .scale = scale,
           .queries = static_cast<const bf16*>(queries.data),
           .y = static_cast<bf16*>(y.data)};
    scratch_ = memory_.emplace_back(device_, backend_.scratch_bytes(op_) + 1).data();
  }

  // Makes it MLA's expanded form. The entries are [sequences, keys in whole pages, heads, width].
  void expand(const Tensor& queries, const Tensor& entries, const Tensor& y) {
    for (const Tensor* tensor : {&queries, &entries, &y}) check(*tensor);
    expanded_ = {.absorbed = op_,
                 .heads = op_.heads,
                 .key_width = static_cast<int>(entries.shape[3] - y.shape[3]),
                 .value_width = static_cast<int>(y.shape[3]),
                 .queries = static_cast<const bf16*>(queries.data),
                 .query_stride = queries.shape[2] * queries.shape[3],
                 .entries = static_cast<const bf16*>(entries.data),
                 .y = static_cast<bf16*>(y.data)};
  }

  void run(uintptr_t stream) const {
    const Handle entered = Runtime::of(device_).enter();
    const Context context{reinterpret_cast<Stream>(stream), scratch_};
    expanded_ ? backend_.run(*expanded_, context) : backend_.run(op_, context);
  }

 private:
  void check(const Tensor& tensor, DType dtype = DType::bf16) const {
    EX_CHECK(
        tensor.shape.size() == 4 && tensor.dtype == dtype && tensor.contiguous() && tensor.device == device_,
        "attention needs contiguous {} tensors of four axes on {}", name_of(dtype), device_.name());
  }

  const int* upload(const std::vector<int>& values) {
    const Runtime& runtime = Runtime::of(device_);
    const Handle entered = runtime.enter();
    std::byte* to = memory_.emplace_back(device_, sizeof(int) * values.size()).data();
    runtime.copy(to, values.data(), sizeof(int) * values.size(), nullptr);
    runtime.synchronize(nullptr);
    return reinterpret_cast<const int*>(to);
  }

  Batch describe(int sequences, int tokens, int length, const std::vector<int>& pages) {
    const int pages_each = ceil_div(length, kPageTokens);
    EX_CHECK(tokens <= length && std::ssize(pages) == int64_t{sequences} * pages_each,
             "{} pages do not suit {} tokens of {} sequences of {}", pages.size(), tokens, sequences, length);
    std::vector<int> positions;
    std::vector<int> token_starts = {0};
    std::vector<int> page_starts;
    for (int s = 0; s < sequences; ++s) {
      for (int position = length - tokens; position < length; ++position) positions.push_back(position);
      token_starts.push_back((s + 1) * tokens);
      page_starts.push_back(s * pages_each);
    }
    const bool decodes = tokens == 1;
    Batch batch{.tokens = sequences * tokens,
                .sequences = sequences,
                .positions = upload(positions),
                .token_starts = upload(token_starts),
                .page_starts = upload(page_starts),
                .pages = upload(pages),
                .decoding = decodes ? sequences : 0,
                .prompt_pages = decodes ? 0 : sequences * pages_each,
                .max_length = length};
    if (decodes) batch.note_decoding_lengths(length, int64_t{sequences} * length);
    return batch;
  }

  Device device_;
  const Backend& backend_;
  std::vector<Memory> memory_;
  std::byte* scratch_ = nullptr;
  AttentionOp op_;
  std::optional<ExpandedAttentionOp> expanded_;
};

}  // namespace

void bind_attention(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  nb::class_<AttentionCall>(module, "AttentionCall")
      .def(nb::init<const Tensor&, const Tensor&, const Tensor&, const std::vector<int>&, int, float>())
      .def("expand", &AttentionCall::expand)
      .def("run", &AttentionCall::run, WithoutGil());
}

}  // namespace expertly::python
