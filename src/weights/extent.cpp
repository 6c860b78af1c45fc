#include "weights/extent.h"

#include <utility>

#include "core/parallel.h"

namespace expertly {

Extent::Extent(const Write& write, int first_row, int rows)
    : write_(write), row_stride_(write.row_stride), col_stride_(write.col_stride) {
  const bool by_rows = write.row_stride >= write.col_stride;
  int64_t run = by_rows ? (write.cols - 1) * write.col_stride + 1 : (rows - 1) * write.row_stride + 1;
  const int64_t pitch = by_rows ? write.row_stride : write.col_stride;
  runs_ = by_rows ? rows : write.cols;
  // Where gate and up rows alternate, reading both costs less than a system call for each.
  if (pitch == run || (write.from->file && by_rows && pitch <= 2 * run)) {
    run += static_cast<int64_t>(std::exchange(runs_, 1) - 1) * pitch;
  } else {
    (by_rows ? row_stride_ : col_stride_) = run;
  }
  const int64_t element = size_of(write.dtype);
  start_ = (write.offset + first_row * write.row_stride) * element;
  run_ = run * element;
  pitch_ = pitch * element;
}

Source Extent::original() const { return {memory(), write_.dtype, write_.row_stride, write_.col_stride}; }

void Extent::gather(std::byte* to) const {
  constexpr size_t kPieceBytes = size_t{1} << 20;
  const Incoming& from = *write_.from;
  const size_t piece = is_one_run() ? kPieceBytes : run_;
  parallel_for(static_cast<int64_t>(ceil_div(bytes(), piece)), [&](int64_t i) {
    const size_t at = i * (is_one_run() ? piece : pitch_);
    const size_t size = min(piece, bytes() - i * piece);
    if (from.file) {
      from.file->read(from.offset + start_ + at, size, to + i * piece);
    } else {
      std::memcpy(to + i * piece, memory() + at, size);
    }
  });
}

void Extent::copy(std::byte* to, const Runtime& runtime, Stream stream) const {
  for (size_t i = 0; i < runs_; ++i) runtime.copy(to + i * run_, memory() + i * pitch_, run_, stream);
}

}  // namespace expertly
