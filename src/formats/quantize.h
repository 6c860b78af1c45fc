// Jobs that turn float values into a weight format.
#pragma once

#include "formats/job.h"

namespace expertly {

// The scale that maps magnitudes up to `amax` onto E4M3's range.
EX_HD float fp8_scale(Format format, float amax) {
  if (format == Format::fp8_ue8m0) return ceil_to_power_of_two(max(amax, 1e-4F) / kE4m3Max);
  return max(amax, 1e-30F) / kE4m3Max;
}

template <class Team>
EX_HD float largest_magnitude(Team team, const Source& from, const Patch& patch, Alarm alarm) {
  float amax = 0;
  bool finite = true;
  patch.cover<8>(team, [&](int row, int col) {
    float values[8];
    from.load8(row, col, patch.col + patch.cols, values);
    EX_UNROLL for (const float value : values) {
      amax = max(amax, fabsf(value));
      finite &= is_finite(value);
    }
  });
  alarm.require(finite);
  return team.max(amax);
}

// Raises *amax to the matrix's largest magnitude, for the formats that have one scale for all of it.
struct Measure {
  Source from;
  int rows, cols;
  float* amax;
  Alarm alarm;

  int64_t tasks() const { return Strips::count(rows, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    team.raise(amax, largest_magnitude(team, from, Strips::patch(rows, cols, task), alarm));
  }
};

struct QuantizeFp8 {
  Source from;
  Weights to;
  const float* amax;  // from Measure, for fp8_tensor
  Alarm alarm;

  int64_t tasks() const { return to.scales_of_rows(to.rows); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const Patch patch = has_block_scales(to.format)
                            ? Patch::of(to.rows, to.cols, kScaleBlock, kScaleBlock, task)
                            : Patch::of(to.rows, to.cols, 1, to.cols, task);
    const float scale = fp8_scale(
        to.format, has_matrix_scale(to.format) ? *amax : largest_magnitude(team, from, patch, alarm));
    if (team.rank() == 0) to.scales[task] = scale;
    patch.cover<8>(team, [&](int row, int col) {
      float values[8];
      uint8_t codes[8];
      from.load8(row, col, to.cols, values);
      EX_UNROLL for (int i = 0; i < 8; ++i) codes[i] = to_e4m3(values[i] / scale);
      store8(to.fp8_codes(row) + col, codes, to.cols - col);
    });
  }
};

struct QuantizeFourBit : MatrixJob {
  const float* amax;  // from Measure, for nvfp4

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    patch_of(task).cover<Atom::kGroupCols>(team, [&](int row, int col) {
      float values[Atom::kGroupCols];
      EX_UNROLL for (int i = 0; i < Atom::kGroupCols; i += 8) from.load8(row, col + i, to.cols, values + i);
      float peaks[2] = {0, 0};  // of each half
      bool finite = true;
      EX_UNROLL for (int i = 0; i < Atom::kGroupCols; ++i) {
        peaks[i / 16] = max(peaks[i / 16], fabsf(values[i]));
        finite &= is_finite(values[i]);
      }
      alarm.require(finite);

      float steps[2];
      store_scales(row, col, peaks[0], peaks[1], steps);
      NibbleGroup group{};
      EX_UNROLL for (int i = 0; i < Atom::kGroupCols; ++i) {
        const float scaled = values[i] / steps[i / 16];
        group.set(i, to.format == Format::int4 ? to_int4(scaled) : to_e2m1(scaled), to.scattered);
      }
      to.group(row, col) = group;
    });
  }

 private:
  // Stores a group's scales, and gives what a code of 1 is worth in each of its halves.
  EX_HD void store_scales(int row, int col, float first_amax, float second_amax, float (&steps)[2]) const {
    uint8_t* stored = to.group_scale(row, col);
    const float group_amax = max(max(first_amax, second_amax), 1e-30F);
    if (to.format == Format::nvfp4) {
      const float global = max(*amax, 1e-30F) / (kE2m1Max * kE4m3Max);
      if (col == 0) to.scales[row] = global;
      EX_UNROLL for (int half = 0; half < 2; ++half) {
        const uint8_t code =
            max<uint8_t>(to_e4m3((half ? second_amax : first_amax) / (kE2m1Max * global)), 1);
        stored[half] = code;
        steps[half] = from_e4m3(code) * global;
      }
    } else if (Atom::scale_dtype(to.format) == DType::e8m0) {
      // Peaks between 6 and 7 steps are clipped to 6, which loses less than doubling the step.
      steps[0] = steps[1] = ceil_to_power_of_two(group_amax / 7);
      *stored = static_cast<uint8_t>(bits_as<uint32_t>(steps[0]) >> 23);
    } else {
      const bf16 scale(group_amax / 7.5F);
      *reinterpret_cast<bf16*>(stored) = scale;
      steps[0] = steps[1] = static_cast<float>(scale);
    }
  }
};

// Float values to Format::bf16_pair.
struct SplitPair : MatrixJob {
  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    patch_of(task).cover<1>(team, [&](int row, int col) {
      const float value = from.at(row, col);
      bf16* high = reinterpret_cast<bf16*>(to.codes) + int64_t{row} * 2 * to.cols + col;
      *high = bf16(value);
      high[to.cols] = bf16(value - static_cast<float>(*high));
      alarm.require(is_finite(static_cast<float>(*high)));
    });
  }
};

// Rewrites block FP8 in place, so that its scales are powers of two. Blocks that have one stay as they are.
struct Resmooth {
  Weights weights;

  int64_t tasks() const { return weights.scales_of_rows(weights.rows); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const Patch patch = Patch::of(weights.rows, weights.cols, kScaleBlock, kScaleBlock, task);
    const float old_scale = weights.scales[task];
    if (old_scale > 0 && old_scale == ceil_to_power_of_two(old_scale)) return;
    const Source codes{weights.codes, DType::e4m3, weights.cols};
    const float scale =
        fp8_scale(Format::fp8_ue8m0, largest_magnitude(team, codes, patch, {}) * fabsf(old_scale));
    patch.cover<1>(team, [&](int row, int col) {
      uint8_t& code = weights.fp8_codes(row)[col];
      code = to_e4m3(from_e4m3(code) * old_scale / scale);
    });
    if (team.rank() == 0) weights.scales[task] = scale;
  }
};

}  // namespace expertly
