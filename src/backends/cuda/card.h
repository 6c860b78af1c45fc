// What the kernels may use on the thread's current device.
#pragma once

namespace expertly::gpu {

#if __CUDA_ARCH__ == 900
constexpr bool kCompiledForHopper = true;
#else
constexpr bool kCompiledForHopper = false;
#endif

constexpr int kMaxSharedBytes = 227 << 10;  // a thread block's limit on Hopper

struct Card {
  static constexpr int kMinSharedBytes = 99 << 10;  // a thread block's limit on Ada and GeForce cards

  int architecture;  // of the code that runs, such as 80; the card itself may be newer
  int shared_bytes;  // the limit for one thread block

  static Card current();

  bool runs_hopper_code() const { return architecture == 90; }
  bool overlaps_launches() const { return architecture >= 90; }
};

}  // namespace expertly::gpu
