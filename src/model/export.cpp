#include "model/export.h"

#include <algorithm>

#include "checkpoint/names.h"
#include "core/check.h"
#include "core/parallel.h"
#include "model/decoder.h"
#include "ops/encode.h"
#include "weights/coverage.h"
#include "weights/tie.h"

namespace expertly {
namespace {

constexpr int kBandElements = 1 << 22;

Weights place_in(std::vector<std::byte>& memory, const Weights& shape, bool with_bias = false) {
  const size_t bytes = shape.placed_bytes(with_bias);
  if (memory.size() < bytes) memory = std::vector<std::byte>(bytes);
  Carver carver(memory.data());
  return shape.place(carver, with_bias);
}

// Bands are whole scale blocks, so they can be quantised apart.
template <class Visit>
void for_each_band(const Weights& matrix, const Visit& visit) {
  const int rows = max(kBandElements / matrix.cols / kScaleBlock, 1) * kScaleBlock;
  for (int first = 0; first < matrix.rows; first += rows)
    visit(matrix.slice(first, min(rows, matrix.rows - first)));
}

void add_error(const Weights& before, const Weights& after, Exporter::Converted& sums) {
  std::vector<std::pair<double, double>> strips(ceil_div(before.rows, Strips::kHeight));
  parallel_for(std::ssize(strips), [&](int64_t strip) {
    std::vector<float> old_values(before.cols);
    std::vector<float> new_values(before.cols);
    double error = 0;
    double norm = 0;
    const int first = static_cast<int>(strip) * Strips::kHeight;
    for (int row = first; row < min(first + Strips::kHeight, before.rows); ++row) {
      decode_row(before, row, old_values.data());
      decode_row(after, row, new_values.data());
      for (int col = 0; col < before.cols; ++col) {
        const double value = old_values[col];
        error += (new_values[col] - value) * (new_values[col] - value);
        norm += value * value;
      }
    }
    strips[strip] = {error, norm};
  });
  for (const auto& [error, norm] : strips) {
    sums.error += error;
    sums.norm += norm;
  }
}

std::optional<DType> dtype_of(const std::vector<Write>& writes, Pieces piece) {
  const auto found = std::ranges::find_if(writes, [&](const Write& write) { return write.pieces & piece; });
  return found == writes.end() ? std::nullopt : std::optional(found->dtype);
}

}  // namespace

Exporter::Exporter(const std::filesystem::path& folder) : writer_(Device{}, cpu_backend()) {
  ModelSpec spec = read_model_spec(folder, Scope::whole_model);
  tensors_ = read_weights(folder, spec);
  EX_CHECK(!tensors_.empty(), "{} holds no tensors", folder.string());
  const std::optional<MtpSpec> head = find_mtp(spec, tensors_);
  try {
    plan(spec, head ? DraftSpec(*head) : DraftSpec());
  } catch (const Error&) {
    if (!head) throw;
    plan(spec, {});  // the model is of use without a draft head whose tensors do not fit
  }

  for (int i = 0; i < std::ssize(table_.slots()); ++i) {
    const Slot& slot = table_.slots()[i];
    if (slot.is_vector() || slot.cut) continue;  // these are copied
    const Format format = is_quantized(slot.weights.format) ? slot.weights.format : Format::bf16;
    const bool excluded = is_quantized(spec.quantization.format) && !is_quantized(format) &&
                          !spec.quantization.covers(slot.module);
    const bool quantizable = slot.kind == Slot::Kind::linear && !excluded;
    matrices_.push_back({i, slot.module, slot.weights.rows, slot.weights.cols, format, quantizable,
                         dtype_of(writes_[i], kBias)});
  }
}

void Exporter::plan(const ModelSpec& spec, const DraftSpec& draft) {
  const FormatChooser formats(spec.quantization, std::nullopt, tensors_);
  Layout layout(formats, cpu_backend());
  const Decoder decoder(layout, spec, draft);
  table_ = std::move(layout.table());

  std::vector<Write> all;
  stored_.clear();
  for (const Incoming& tensor : tensors_) {
    const std::vector<Write> writes = table_.plan(tensor);
    all.insert(all.end(), writes.begin(), writes.end());
    if (parse_name(tensor.name).role != Role::unused)
      stored_.push_back({&tensor, writes.empty() ? -1 : writes.front().slot});
  }
  Coverage(table_).rehearse(all, false);
  writes_.resize(table_.slots().size());
  for (const Write& write : all) writes_[write.slot].push_back(write);
}

// Floats keep their dtype, so that nothing is rounded twice.
Weights Exporter::load(int slot) {
  const std::vector<Write>& writes = writes_.at(slot);
  Weights shape = table_.slots()[slot].weights;
  if (!is_quantized(shape.format))
    shape.format = plain_format(dtype_of(writes, kCodes).value_or(DType::bf16));
  const Weights matrix = place_in(source_, shape, shape.bias != nullptr);
  for (const Write& write : writes) writer_.write(write, matrix);
  writer_.finish();
  if (matrix.format == Format::fp8_ue8m0) writer_.run(Resmooth{matrix});
  return matrix;
}

Source Exporter::values_of(const Weights& band) {
  if (!is_quantized(band.format)) return {band.codes, plain_dtype(band.format), band.cols};
  values_.resize(static_cast<size_t>(band.rows) * band.cols);
  parallel_for(band.rows,
               [&](int64_t row) { decode_row(band, static_cast<int>(row), &values_[row * band.cols]); });
  return {values_.data(), DType::f32, band.cols};
}

float Exporter::peak_of(const Weights& matrix) {
  if (matrix.format == Format::nvfp4) return fabsf(matrix.scales[0]) * kE2m1Max * kE4m3Max;
  float peak = 0;
  for_each_band(matrix, [&](const Weights& band) {
    writer_.run(Measure{values_of(band), band.rows, band.cols, &peak, {}});
  });
  return peak;
}

float Exporter::peak(int slot) { return peak_of(load(slot)); }

Weights Exporter::recode(const Weights& band, Format format, float peak) {
  const Weights to = place_in(target_, {format, 1, 1, band.rows, band.cols});
  if (has_block_scales(band.format) && has_block_scales(format)) {
    std::copy_n(band.codes, band.bytes_of_rows(band.rows), to.codes);
    std::copy_n(band.scales, band.scales_of_rows(band.rows), to.scales);
    if (format == Format::fp8_ue8m0) writer_.run(Resmooth{to});
  } else {
    writer_.run(encode_job(values_of(band), to, &peak));
  }
  return to;
}

Exporter::Converted Exporter::convert(int slot, Format format, std::optional<float> shared_peak) {
  const Weights matrix = load(slot);
  const std::string& module = table_.slots()[slot].module;
  require_whole_groups(module, format, matrix.cols);
  const float peak = shared_peak ? *shared_peak : has_matrix_scale(format) ? peak_of(matrix) : 0;
  const bool unchanged = matrix.format == format && (format != Format::nvfp4 || peak == peak_of(matrix));

  Converted result;
  result.packed.codes.reserve(Weights{.format = format, .cols = matrix.cols}.bytes_of_rows(matrix.rows));
  for_each_band(matrix, [&](const Weights& band) {
    const Weights recoded = unchanged ? band : recode(band, format, peak);
    add_error(band, recoded, result);
    result.packed.append(recoded);
  });
  EX_CHECK(std::isfinite(result.error), "{} has values that {} cannot hold", module, name_of(format));
  if (const std::optional<DType> dtype = dtype_of(writes_[slot], kBias)) {
    result.bias.resize(static_cast<size_t>(matrix.rows) * size_of(*dtype));
    writer_.run(Convert{{matrix.bias, DType::f32}, 1, matrix.rows, result.bias.data(), *dtype});
  }
  return result;
}

}  // namespace expertly
