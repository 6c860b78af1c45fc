// Expert parallelism inside a kernel. Each token has one owner, and each rank has a mailbox that all the
// others have mapped:
//
//   1. An owner lays its tokens in its own mailbox, and each pair's expert in that of the expert's rank.
//   2. The ranks pass a barrier. Each then fetches the tokens that chose its experts, and multiplies them.
//   3. It writes each result into the owner's mailbox. After a second barrier, the owners sum.
//   4. If every rank needs all the sums, they pass a third, and fetch them from each other.
//
// Whatever one step writes, every rank has finished reading a barrier earlier, so one mailbox is enough.
#pragma once

#include "core/carver.h"
#include "formats/weights.h"

namespace expertly {

constexpr int kMaxPeers = 16;
constexpr int kBarrierBits = 2;  // a rank is never more than one barrier ahead of another

// Where things lie in every rank's mailbox. A pair is a token and one of its slots.
struct Mailbox {
  struct Shape {
    int ranks, tokens, top_k, width;
    bool row_for_each_pair;  // rather than for each token
    bool gathers;            // step 4

    bool operator==(const Shape&) const = default;
    size_t pairs() const { return static_cast<size_t>(tokens) * top_k; }
  };

  struct Header {
    uint32_t barriers[kMaxPeers];  // the last that each rank has come to: a tag, and a count in the low bits
    int tokens[kMaxPeers];         // that each owns in this call
    int broken;                    // a peer failed to come, so this rank waits for nobody again
  };

  // In bytes, after the header.
  size_t ids;  // [pairs, ranks]: this rank's own number for the expert, and -1 between calls
  size_t rows, scales;
  size_t results;  // [pairs, width]
  size_t sums;
  size_t bytes;

  static Mailbox of(const Shape& shape) {
    const size_t rows = shape.row_for_each_pair ? shape.pairs() : shape.tokens;
    size_t used = 0;
    const auto after = [&](size_t bytes) { return used += round_up(bytes, Carver::kAlignment); };
    return {after(sizeof(Header)),
            after(sizeof(int) * shape.pairs() * shape.ranks),
            after(sizeof(bf16) * rows * shape.width),
            after(sizeof(float) * rows * ceil_div(shape.width, kScaleBlock)),
            after(sizeof(bf16) * shape.pairs() * shape.width),
            after(shape.gathers ? sizeof(bf16) * shape.tokens * shape.width : 0)};
  }
};

// One rank's view of its group, for one call.
struct Peers {
  int rank = 0, size = 0;
  int experts = 0;      // of all ranks, which divide them as Share does
  int most_tokens = 0;  // that any rank owns
  int gathered = 0;     // if positive, y gets so many tokens' sums: `most_tokens` from each rank in turn
  uint32_t tag = 0;     // only ranks that agree on it pass a barrier together
  int sharers = 1;      // ranks whose kernels must fit on this GPU at once
  int64_t timeout_ns = 0;
  int* missing = nullptr;  // in host memory: becomes the rank that failed to come in time
  Mailbox layout{};
  std::byte* mailboxes[kMaxPeers]{};

  EX_HD int first_expert(int peer) const { return peer * experts / size; }
  EX_HD int holder_of(int expert) const { return ((expert + 1) * size - 1) / experts; }

  template <class T>
  EX_HD T* at(int peer, size_t offset) const {
    return reinterpret_cast<T*>(mailboxes[peer] + offset);
  }
  EX_HD Mailbox::Header& header(int peer) const { return *at<Mailbox::Header>(peer, 0); }
};

}  // namespace expertly
