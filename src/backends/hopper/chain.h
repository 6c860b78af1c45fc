// What the kernels for a few tokens share. They form a chain: each takes half of an SM, so that the next
// launch can fetch its weights beside it.
#pragma once

#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// An SM's 228 KiB have room for a leading block and a following one, but not for two leading ones: they would
// share its time while another SM had none. A following launch starts when each SM holds a block of the one
// before.
constexpr int kLeadingBytes = (113 << 10) + 128;
constexpr int kFollowingBytes = (113 << 10) - 128;

// A load waits behind all that the GPU has asked for before it, so a full ring of requests would add
// microseconds to the loads of the tokens, here and in the launch before. Until its tokens have come, a block
// has only so many bytes on their way: about what an SM reads in the time of one load.
constexpr int kEarlyBytes = 24 << 10;
inline int early_stages(int stage_bytes) { return max((kEarlyBytes + stage_bytes / 2) / stage_bytes, 1); }

// Eight rows of one block of columns.
EX_HD constexpr int half_block_bytes(Format format) {
  return is_four_bit(format) ? Atom::bytes(format) : 8 * kBlockBytes;
}

// What a block's consumers have done so far.
enum class Progress : uint8_t { waiting, woken, staged };

// Launches take turns at fetching weights. One that fetched sooner would only slow the launch before it, and
// leave memory idle between the two.
struct Turn {
  static constexpr int kBlocks = 256;

  // For each thread block, the number of the last launch that has had its turn. It is no more than a hint, as
  // launches in other streams write here too.
  volatile uint32_t* passed = nullptr;
  uint32_t number = 0;

  static Turn next();
};

// Divides by one multiplication. It is exact while the number times the divisor is under 2^31.
struct Divisor {
  uint32_t value = 1, inverse = 1U << 31;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), inverse(ceil_div<uint32_t>(1U << 31, divisor)) {}

  EX_HD int size() const { return static_cast<int>(value); }
  EX_HD int quotient(uint32_t number) const { return static_cast<int>(uint64_t{2 * number} * inverse >> 32); }
  EX_HD int remainder(int number) const { return number - quotient(number) * size(); }
};

// Where a thread block keeps its tokens: see tokens.cuh.
struct TokenLayout {
  // The tokens that there is room for. An odd number spreads interleaved ones over the banks.
  int columns = 0;
  Divisor pieces;  // of 16 bytes, in each
  int pieces_at = 0, scales_at = 0;

  TokenLayout() = default;
  TokenLayout(int tokens, int blocks) : columns(tokens | 1), pieces(blocks * kBlockBytes / 16) {}

  // With room for what the instruction's spare columns read.
  int pieces_bytes() const { return 16 * (pieces.size() * columns + 8); }
  int scales_bytes() const { return static_cast<int>(sizeof(float)) * (pieces.size() / 8 * columns + 2); }
};

constexpr int kNormWarps = 12;        // at most, where each thread block repeats a norm
constexpr int kMaxChosenAmong = 512;  // experts, whose keys a warp holds in registers

}  // namespace expertly::hopper
