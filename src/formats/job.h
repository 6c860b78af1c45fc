// A job is work that is written once and gives the same bits on every device. It has
//
//   int64_t tasks() const;                           how many independent pieces there are
//   void operator()(Team team, int64_t task) const;  one piece, shared out among a team
//
// A team is a thread block on a GPU, and one thread on the CPU; core/team.h has its interface.
#pragma once

#include "formats/weights.h"

namespace expertly {

// A matrix that a job reads. Strides are in elements, and may be zero to repeat a value.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::bf16;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  EX_HD float at(int64_t row, int64_t col) const {
    return load_float(data, dtype, row * row_stride + col * col_stride);
  }

  EX_HD const uint8_t* bytes(int64_t row, int64_t col) const {
    return static_cast<const uint8_t*>(data) + (row * row_stride + col * col_stride) * size_of(dtype);
  }

  // Eight neighbours in a row of `cols`, with zeros past its end.
  EX_HD void load8(int64_t row, int col, int cols, float* values) const {
    struct alignas(16) Eight {
      bf16 values[8];
    };
    const uint8_t* first = bytes(row, col);
    if (dtype == DType::bf16 && col_stride == 1 && col + 8 <= cols &&
        reinterpret_cast<uintptr_t>(first) % 16 == 0) {
      const Eight eight = *reinterpret_cast<const Eight*>(first);
      EX_UNROLL for (int i = 0; i < 8; ++i) values[i] = static_cast<float>(eight.values[i]);
    } else {
      EX_UNROLL for (int i = 0; i < 8; ++i) values[i] = col + i < cols ? at(row, col + i) : 0;
    }
  }
};

// Where a job reports a value that no weight may have. The host reads it after the stream has run.
struct Alarm {
  int* flag = nullptr;
  int id = 0;

  EX_HD void require(bool fine) const {
    if (!fine && flag) *flag = id;
  }
};

// Stores the first `count` of eight values, in one instruction where it can.
template <class T>
EX_HD void store8(T* to, const T (&values)[8], int count) {
  struct alignas(8 * sizeof(T)) Eight {
    T values[8];
  };
  if (count >= 8 && reinterpret_cast<uintptr_t>(to) % sizeof(Eight) == 0) {
    *reinterpret_cast<Eight*>(to) = bits_as<Eight>(values);
  } else {
    EX_UNROLL for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = values[i];
    }
  }
}

// A rectangle of a matrix, which a team covers in runs of kRun columns.
struct Patch {
  int row, col, rows, cols;

  // Patch `index` of a matrix that is cut into patches of `height` by `width`.
  EX_HD static Patch of(int rows, int cols, int height, int width, int64_t index) {
    const int across = ceil_div(cols, width);
    const int row = static_cast<int>(index / across) * height;
    const int col = static_cast<int>(index % across) * width;
    return {row, col, min(height, rows - row), min(width, cols - col)};
  }

  template <int kRun, class Team, class Body>
  EX_HD void cover(Team team, const Body& body) const {
    const int runs = ceil_div(cols, kRun);
    for (int i = team.rank(); i < rows * runs; i += team.size()) body(row + i / runs, col + i % runs * kRun);
  }
};

// The cut that most jobs use: patches one strip high, and wide enough to occupy a team.
struct Strips {
  static constexpr int kHeight = 8;
  static constexpr int kWidth = 1024;

  EX_HD static int64_t count(int rows, int cols) {
    return int64_t{ceil_div(rows, kHeight)} * ceil_div(cols, kWidth);
  }
  EX_HD static Patch patch(int rows, int cols, int64_t index) {
    return Patch::of(rows, cols, kHeight, kWidth, index);
  }
};

// Jobs of one kind and size as one job, which saves a GPU a launch for each.
template <class Work>
struct JobBatch {
  const Work* jobs;  // in the device's memory
  int count, tasks_each;

  int64_t tasks() const { return int64_t{count} * tasks_each; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    jobs[task / tasks_each](team, task % tasks_each);
  }
};

// What the jobs that fill a matrix strip by strip share.
struct MatrixJob {
  Source from;
  Weights to;
  Alarm alarm{};

  int64_t tasks() const { return Strips::count(to.rows, to.cols); }
  EX_HD Patch patch_of(int64_t task) const { return Strips::patch(to.rows, to.cols, task); }
};

}  // namespace expertly
