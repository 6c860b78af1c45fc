// How values become weights that a backend can multiply.
#pragma once

#include "ops/backend.h"

namespace expertly {

// Takes room for weights of this format and shape, laid out as the backend reads them.
inline Weights place_for(const Backend& backend, Weights shape, Carver& memory, bool with_bias = false) {
  shape.scattered = backend.scatters(shape.format);
  return shape.place(memory, with_bias);
}

// Writes float values into a matrix, or a slice of one, in its format. A format with one scale for the
// whole matrix reads *amax, which Measure has filled.
inline Job encode_job(const Source& from, const Weights& to, const float* amax, Alarm alarm = {}) {
  if (is_fp8(to.format)) return QuantizeFp8{from, to, amax, alarm};
  if (is_four_bit(to.format)) return QuantizeFourBit{{from, to, alarm}, amax};
  if (to.format == Format::bf16_pair) return SplitPair{{from, to, alarm}};
  return Convert{from, to.rows, to.cols, to.codes, plain_dtype(to.format), alarm};
}

}  // namespace expertly
