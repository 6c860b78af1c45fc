// From weights in host memory back to plain values, and to the bytes that checkpoints hold.
#pragma once

#include <vector>

#include "formats/weights.h"

namespace expertly {

// Weights::at for a whole row, with each scale read once.
void decode_row(const Weights& from, int row, float* values);

// Rows with no gaps. Four-bit codes lie two a byte, the even column low.
struct Packed {
  std::vector<uint8_t> codes, scales;
  float global_scale = 1;  // NVFP4's, which multiplies

  void append(const Weights& rows);
};

}  // namespace expertly
