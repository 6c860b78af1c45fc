#include "weights/format_chooser.h"

#include "checkpoint/names.h"
#include "core/check.h"
#include "formats/weights.h"

namespace expertly {
namespace {

// Counting would not do: a matrix of 16,384 columns, such as DeepSeek-V3's o_proj, has as many blocks as
// rows.
bool is_one_for_each_row(Shape scales, Shape weight) {
  if (weight.empty()) return false;
  weight.back() = 1;
  if (scales.size() < weight.size()) scales.push_back(1);
  return scales == weight;
}

}  // namespace

FormatChooser::FormatChooser(Quantization declared, std::optional<Format> wanted,
                             std::span<const Incoming> tensors, std::optional<Format> head)
    : declared_(std::move(declared)), wanted_(wanted), head_(head) {
  if (wanted) require_offered(*wanted);
  if (head) require_offered(*head);
  for (const Incoming& tensor : tensors) {
    const TensorName name = parse_name(tensor.name);
    if (name.role == Role::weight) stored_[name.module].weight = &tensor;
    if (name.role == Role::scale) stored_[name.module].scale = &tensor;
  }
}

bool FormatChooser::stores(const std::string& module) const {
  return stored_.contains(canonical_module(module));
}

Format FormatChooser::stored_format(const Stored& stored) const {
  const Format declared = declared_.format;
  const DType code = stored.weight->tensor.dtype;
  const Incoming* scale = stored.scale;
  if (code == DType::i32) return Format::int4;
  if (code == DType::u8 || code == DType::i8) {
    if (!scale) return declared == Format::nvfp4 ? declared : Format::mxfp4;
    return scale->tensor.dtype == DType::e4m3 ? Format::nvfp4 : Format::mxfp4;
  }
  if (code != DType::e4m3) return Format::bf16;
  if (!scale) return is_fp8(declared) ? declared : Format::fp8;
  const Shape& shape = stored.weight->tensor.shape;
  const int64_t scales = scale->tensor.size();
  if (is_one_for_each_row(scale->tensor.shape, shape)) return Format::fp8_channel;
  if (has_block_scales(declared)) return declared;
  if (scale->name.ends_with("_inv") && scales > 1) return Format::fp8;
  return scales <= (shape.size() == 3 ? 2 * shape[0] : 1) ? Format::fp8_tensor : Format::fp8;
}

Format FormatChooser::choose(const std::string& module, const std::string& fused, bool precise) const {
  auto found = stored_.find(canonical_module(module));
  if (found == stored_.end()) found = stored_.find(canonical_module(fused));
  const bool has_tensor = found != stored_.end() && found->second.weight;
  const Format stored = has_tensor ? stored_format(found->second) : declared_.format_of(module, precise);
  const bool is_head = module == "lm_head";
  const std::optional<Format> wanted = is_head ? head_ : precise ? std::nullopt : wanted_;
  if (!wanted) return stored;
  if (!is_quantized(stored))
    return is_head || declared_.covers(module) || !is_quantized(declared_.format) ? *wanted : stored;
  EX_CHECK(stored == *wanted || (has_block_scales(stored) && has_block_scales(*wanted)),
           "{} is stored as {} and cannot become {} while loading; `expertly quantize` converts checkpoints",
           module, name_of(stored), name_of(*wanted));
  return *wanted;
}

}  // namespace expertly
