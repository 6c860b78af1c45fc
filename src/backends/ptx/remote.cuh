// Writing to the shared memory of another thread block of the cluster. It needs sm_90.
#pragma once

#include <cstdint>

namespace expertly::ptx {

// Starts to copy a multiple of 16 bytes from this block's shared memory. `to` and the mbarrier that counts
// the bytes are cluster addresses in one other block.
__device__ __forceinline__ void bulk_copy_to_remote(uint32_t to, uint32_t from, uint32_t bytes,
                                                    uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          to),
      "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

}  // namespace expertly::ptx
