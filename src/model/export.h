// Reads a checkpoint one matrix at a time, and gives each in another format. The caller writes the files.
#pragma once

#include <optional>

#include "config/draft_spec.h"
#include "weights/packing.h"
#include "weights/writer.h"

namespace expertly {

class Exporter {
 public:
  struct Matrix {
    int slot;
    std::string module;
    int rows, cols;
    Format format;     // as it is stored; bf16 for any float
    bool quantizable;  // whether `quantize` converts it while loading
    std::optional<DType> bias;
  };

  // A tensor that an export needs: part of the slot's content, or outside the decoder if that is -1.
  struct Stored {
    const Incoming* tensor;
    int slot;
  };

  struct Converted {
    Packed packed;
    std::vector<uint8_t> bias;   // in its stored dtype
    double error = 0, norm = 0;  // sums of squares
  };

  // Throws unless the checkpoint is whole, and fits its config.
  explicit Exporter(const std::filesystem::path& folder);
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;

  const std::vector<Matrix>& matrices() const { return matrices_; }
  const std::vector<Stored>& stored() const { return stored_; }

  // The magnitude that a scale for the whole matrix must reach.
  float peak(int slot);

  // Matrices that are given one `shared_peak` get one NVFP4 global scale.
  Converted convert(int slot, Format format, std::optional<float> shared_peak = {});

 private:
  void plan(const ModelSpec& spec, const DraftSpec& draft);
  Weights load(int slot);
  float peak_of(const Weights& matrix);
  Source values_of(const Weights& band);
  Weights recode(const Weights& band, Format format, float peak);

  std::vector<Incoming> tensors_;
  SlotTable table_;
  std::vector<std::vector<Write>> writes_;  // of each slot
  std::vector<Matrix> matrices_;
  std::vector<Stored> stored_;
  Writer writer_;
  std::vector<std::byte> source_, target_;
  std::vector<float> values_;
};

}  // namespace expertly
