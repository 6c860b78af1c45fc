// What the kernels may use on the thread's current device.
#pragma once

namespace expertly::gpu {

#if __CUDA_ARCH__ == 900
constexpr bool kCompiledForHopper = true;
#else
constexpr bool kCompiledForHopper = false;
#endif

struct Card {
  static constexpr int kLeastSharedBytes = 99 << 10;

  int architecture;  // that its kernels were compiled for, such as 80; the card may be newer
  int shared_bytes;  // the most for a thread block

  static Card current();

  bool runs_hopper_code() const { return architecture == 90; }
  bool overlaps_launches() const { return architecture >= 90; }
};

}  // namespace expertly::gpu
