#include "weights/tie.h"

#include <algorithm>

#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"
#include "core/check.h"

namespace expertly {
namespace {

constexpr std::string_view kEmbedding = "model.embed_tokens";
constexpr std::string_view kHead = "lm_head";
constexpr int64_t kBandBytes = 8 << 20;

bool belongs_to(const Incoming& tensor, std::string_view module) {
  const TensorName name = parse_name(tensor.name);
  return name.module == module && name.role != Role::unused;
}

bool is_float_matrix(const Incoming& incoming, const Shape& shape) {
  const Tensor& tensor = incoming.tensor;
  return parse_name(incoming.name).role == Role::weight && is_wide_float(tensor.dtype) &&
         tensor.shape == shape && shape.size() == 2 && tensor.size() > 0 &&
         std::ranges::max(shape) <= Json::kMaxCount && tensor.stride(0) >= 0 && tensor.stride(1) >= 0;
}

Write whole(const Incoming& matrix, int slot) {
  const Tensor& tensor = matrix.tensor;
  return {.from = &matrix,
          .slot = slot,
          .pieces = kCodes,
          .dtype = tensor.dtype,
          .rows = static_cast<int>(tensor.shape[0]),
          .cols = static_cast<int>(tensor.shape[1]),
          .row_stride = tensor.stride(0),
          .col_stride = tensor.stride(1)};
}

// What the checksum of a BF16 slot would be after this write. It passes through scratch, a band at a time.
uint64_t checksum_of(const Write& write, Writer& writer) {
  const int64_t row_bytes = sizeof(bf16) * write.cols;
  const int band_rows = static_cast<int>(round_up(ceil_div(kBandBytes, row_bytes), Atom::kRows));
  const Memory scratch(writer.device(), min(band_rows, write.rows) * row_bytes);
  uint64_t sum = 0;
  for (int first = 0; first < write.rows; first += band_rows) {
    Write band = write;
    band.rows = min(band_rows, write.rows - first);
    band.offset += first * write.row_stride;
    const Weights to{.rows = band.rows, .cols = band.cols, .codes = scratch.data()};
    writer.write(band, to);
    writer.finish();
    sum += writer.checksum(to, first * row_bytes);
  }
  return sum;
}

bool hold_the_same(const Write& a, const Write& b, Writer& writer) {
  const auto place = [](const Write& w) {
    return std::tuple(w.from->file, w.from->offset, w.from->tensor.data, w.dtype, w.row_stride, w.col_stride);
  };
  return place(a) == place(b) || checksum_of(a, writer) == checksum_of(b, writer);
}

void require_tied(bool equal) {
  EX_CHECK(
      equal,
      "this refit would untie lm_head from model.embed_tokens, which this model holds as one tensor "
      "(tie_word_embeddings): send equal floats for both, or load a checkpoint that has a head of its own");
}

}  // namespace

std::vector<Incoming> read_weights(const std::filesystem::path& folder, ModelSpec& spec) {
  std::vector<Incoming> tensors = read_checkpoint(folder);
  if (!spec.tied_embeddings) return tensors;
  const auto is_head = [](const Incoming& tensor) { return belongs_to(tensor, kHead); };
  const auto head = std::ranges::find_if(tensors, is_head);
  if (head == tensors.end()) return tensors;
  const auto embedding =
      std::ranges::find_if(tensors, [](const Incoming& tensor) { return belongs_to(tensor, kEmbedding); });
  if (embedding == tensors.end()) {
    head->name.replace(head->name.find(kHead), kHead.size(), kEmbedding);
    return tensors;
  }
  const Shape& shape = embedding->tensor.shape;
  Writer writer(Device{}, cpu_backend());
  spec.tied_embeddings = std::ranges::count_if(tensors, is_head) == 1 && is_float_matrix(*embedding, shape) &&
                         is_float_matrix(*head, shape) &&
                         hold_the_same(whole(*head, 0), whole(*embedding, 0), writer);
  if (spec.tied_embeddings) tensors.erase(head);
  return tensors;
}

std::optional<TiedHead> TiedHead::of(const SlotTable& table, Writer& writer, bool partial) {
  const std::vector<Slot>& slots = table.slots();
  const auto embedding = std::ranges::find(slots, kEmbedding, &Slot::module);
  if (embedding == slots.end() || std::ranges::count(slots, kHead, &Slot::module) > 0) return {};
  return TiedHead(static_cast<int>(embedding - slots.begin()), embedding->weights, writer, partial);
}

void TiedHead::admit(std::span<const Incoming* const> skipped, std::vector<Write>& writes) {
  std::optional<Write> head;
  std::optional<Write> embedding;
  for (const Incoming* tensor : skipped) {
    if (!belongs_to(*tensor, kHead)) continue;
    require_tied(is_float_matrix(*tensor, {embedding_.rows, embedding_.cols}));
    EX_CHECK(tensor->file || tensor->tensor.data, "tensor {} has no data", tensor->name);
    head = whole(*tensor, slot_);
  }
  for (const Write& write : writes) {
    if (write.slot == slot_) embedding = write;
  }

  if (embedding) {
    if (head || early_head_)
      require_tied(head ? hold_the_same(*head, *embedding, *writer_)
                        : checksum_of(*embedding, *writer_) == early_head_);
    has_embedding_ = true;
    early_head_.reset();
  } else if (head && has_embedding_) {
    require_tied(checksum_of(*head, *writer_) == writer_->checksum(embedding_));
  } else if (head) {
    early_head_ = checksum_of(*head, *writer_);
    if (!partial_) writes.push_back(*head);
  }
}

void TiedHead::finish() {
  if (early_head_ && partial_) require_tied(early_head_ == writer_->checksum(embedding_));
  early_head_.reset();
}

}  // namespace expertly
