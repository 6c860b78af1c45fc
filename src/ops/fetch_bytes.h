#pragma once

#include "formats/job.h"

namespace expertly {

// Copies from the host's pinned memory, with a kernel in place of a copy engine. Both ends are aligned to 16
// bytes, and have room for a multiple of that.
struct FetchBytes {
  struct alignas(16) Piece {
    uint32_t words[4];
  };
  static constexpr int64_t kTaskPieces = 256;
  // Twice what fills the link. More would queue there, and hold up the driver's mapping of memory.
  static constexpr int64_t kMaxTasks = 64;

  void* to;
  const void* from;
  size_t bytes;

  EX_HD int64_t pieces() const { return static_cast<int64_t>(ceil_div(bytes, sizeof(Piece))); }
  EX_HD int64_t tasks() const { return min(ceil_div(pieces(), kTaskPieces), kMaxTasks); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    for (int64_t first = task * kTaskPieces; first < pieces(); first += tasks() * kTaskPieces) {
      for (int64_t i = first + team.rank(); i < min(first + kTaskPieces, pieces()); i += team.size())
        static_cast<Piece*>(to)[i] = static_cast<const Piece*>(from)[i];
    }
  }
};

}  // namespace expertly
