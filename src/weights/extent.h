#pragma once

#include "core/runtime.h"
#include "formats/job.h"
#include "weights/slots.h"

namespace expertly {

// Where some rows of a write lie in their tensor: as runs along its faster axis, with whatever lies between
// their elements.
class Extent {
 public:
  Extent(const Write& write, int first_row, int rows);

  size_t bytes() const { return runs_ * run_; }
  bool is_one_run() const { return runs_ == 1; }

  // The rows where they lie in memory, and in a copy of the runs.
  Source original() const;
  Source copied_to(const std::byte* copy) const { return {copy, write_.dtype, row_stride_, col_stride_}; }

  // Copies the runs from a file or from host memory.
  void gather(std::byte* to) const;

  // Queues their copy from any memory.
  void copy(std::byte* to, const Runtime& runtime, Stream stream) const;

 private:
  const std::byte* memory() const { return static_cast<const std::byte*>(write_.from->tensor.data) + start_; }

  const Write& write_;
  size_t start_, run_, pitch_, runs_;  // all but the last are bytes
  int64_t row_stride_, col_stride_;    // in the copy
};

}  // namespace expertly
