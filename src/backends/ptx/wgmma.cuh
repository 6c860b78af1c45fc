// Hopper's wgmma: a warpgroup's 64 x N GEMM instruction. A and B are both K-major, unless a name says
// otherwise.
#pragma once

#include "backends/ptx/registers.cuh"

namespace expertly::ptx {

// A tile of 128-byte rows under the 128-byte swizzle, at a multiple of 1024 in shared memory.
struct SharedTile {
  uint32_t address, pitch;  // in units of 16 bytes; the pitch is from one run of 8 rows to the next

  __device__ explicit SharedTile(const void* tile, int pitch_bytes = 1024)
      : address((shared_address(tile) & 0x3FFFF) / 16), pitch(pitch_bytes / 16) {}

  // The descriptor for one instruction, which takes 32 bytes of each row, `bytes` past the tile's start.
  __device__ uint64_t at(int bytes) const {
    constexpr uint32_t kSwizzle = 1U << 30;
    return uint64_t{kSwizzle | pitch} << 32 | (address + bytes / 16);
  }
};

// `count` rows with no swizzle, interleaved in pieces of 16 bytes. An instruction takes runs of 8 of them,
// each 8 pieces after the one before.
struct InterleavedRows {
  uint32_t address, count;

  __device__ InterleavedRows(const void* first, int rows)
      : address((shared_address(first) & 0x3FFFF) / 16), count(rows) {}

  // The descriptor for one instruction, which takes this piece of each row and the next.
  __device__ uint64_t at(int piece) const {
    return uint64_t{8} << 32 | ((count << 16) + address + piece * count);
  }
};

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts the instructions of `issue` as one batch.
template <class Issue>
__device__ __forceinline__ void wgmma_start(const Issue& issue) {
  wgmma_fence();
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most this many batches are still running. Their registers must not be touched before that.
template <int kRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

// Runs `start`, which starts batches on these sums, and waits for them.
template <int kWidth, class Start>
__device__ __forceinline__ void wgmma_await(float* sums, const Start& start) {
  pin<kWidth / 2>(sums);
  start();
  wgmma_wait<0>();
  pin<kWidth / 2>(sums);
}

template <int kWidth, class Issue>
__device__ __forceinline__ void wgmma_batch(float* sums, const Issue& issue) {
  wgmma_await<kWidth>(sums, [&] { wgmma_start(issue); });
}

// In each 8 columns j, a thread holds d[4j], d[4j + 1] of row lane / 4 in its warp's 16 rows, and
// d[4j + 2], d[4j + 3] of the row 8 below, at columns 2 * (lane % 4) and the next.
template <int kWidth>
struct Wgmma;

// Inline PTX must spell out each register, so the lists are built up here.
// clang-format off
#define EX_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define EX_NAMES4 "%0, %1, %2, %3"
#define EX_NAMES8 EX_NAMES4 ", %4, %5, %6, %7"
#define EX_NAMES12 EX_NAMES8 ", %8, %9, %10, %11"
#define EX_NAMES16 EX_NAMES12 ", %12, %13, %14, %15"
#define EX_NAMES20 EX_NAMES16 ", %16, %17, %18, %19"
#define EX_NAMES24 EX_NAMES20 ", %20, %21, %22, %23"
#define EX_NAMES32 EX_NAMES24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define EX_NAMES40 EX_NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define EX_NAMES48 EX_NAMES40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define EX_NAMES56 EX_NAMES48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define EX_NAMES64 EX_NAMES56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define EX_NAMES80 EX_NAMES64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define EX_NAMES96 EX_NAMES80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define EX_NAMES112 EX_NAMES96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define EX_NAMES128 EX_NAMES112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define EX_SUMS4 EX_D4(0)
#define EX_SUMS8 EX_SUMS4, EX_D4(4)
#define EX_SUMS12 EX_SUMS8, EX_D4(8)
#define EX_SUMS16 EX_SUMS12, EX_D4(12)
#define EX_SUMS20 EX_SUMS16, EX_D4(16)
#define EX_SUMS24 EX_SUMS20, EX_D4(20)
#define EX_SUMS32 EX_SUMS24, EX_D4(24), EX_D4(28)
#define EX_SUMS40 EX_SUMS32, EX_D4(32), EX_D4(36)
#define EX_SUMS48 EX_SUMS40, EX_D4(40), EX_D4(44)
#define EX_SUMS56 EX_SUMS48, EX_D4(48), EX_D4(52)
#define EX_SUMS64 EX_SUMS56, EX_D4(56), EX_D4(60)
#define EX_SUMS80 EX_SUMS64, EX_D4(64), EX_D4(68), EX_D4(72), EX_D4(76)
#define EX_SUMS96 EX_SUMS80, EX_D4(80), EX_D4(84), EX_D4(88), EX_D4(92)
#define EX_SUMS112 EX_SUMS96, EX_D4(96), EX_D4(100), EX_D4(104), EX_D4(108)
#define EX_SUMS128 EX_SUMS112, EX_D4(112), EX_D4(116), EX_D4(120), EX_D4(124)

#define EX_WGMMA(N, COUNT, P, Q, R, S, T, U)                                                               \
  template <>                                                                                              \
  struct Wgmma<N> {                                                                                        \
    __device__ static void bf16(float* d, uint64_t a, uint64_t b) {                                        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" EX_NAMES##COUNT "}, "      \
                   "%" #P ", %" #Q ", 1, 1, 1, 0, 0;" : EX_SUMS##COUNT : "l"(a), "l"(b));                  \
    }                                                                                                      \
    __device__ static void bf16(float* d, const uint32_t (&a)[4], uint64_t b) {                            \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" EX_NAMES##COUNT "}, "      \
                   "{%" #P ", %" #Q ", %" #R ", %" #S "}, %" #T ", 1, 1, 1, 0;"                            \
                   : EX_SUMS##COUNT : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                 \
    }                                                                                                      \
    __device__ static void fp8(float* d, uint64_t a, uint64_t b, bool add) {                               \
      asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #R ", 0;"                                        \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" EX_NAMES##COUNT "}, "      \
                   "%" #P ", %" #Q ", add, 1, 1; }" : EX_SUMS##COUNT : "l"(a), "l"(b), "r"(int{add}));     \
    }                                                                                                      \
    __device__ static void fp8(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {                   \
      asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #U ", 0;"                                        \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" EX_NAMES##COUNT "}, "      \
                   "{%" #P ", %" #Q ", %" #R ", %" #S "}, %" #T ", add, 1, 1; }" : EX_SUMS##COUNT          \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}));                   \
    }                                                                                                      \
  }

EX_WGMMA(8, 4, 4, 5, 6, 7, 8, 9);
EX_WGMMA(16, 8, 8, 9, 10, 11, 12, 13);
EX_WGMMA(32, 16, 16, 17, 18, 19, 20, 21);
EX_WGMMA(40, 20, 20, 21, 22, 23, 24, 25);
EX_WGMMA(64, 32, 32, 33, 34, 35, 36, 37);
EX_WGMMA(96, 48, 48, 49, 50, 51, 52, 53);
EX_WGMMA(128, 64, 64, 65, 66, 67, 68, 69);
EX_WGMMA(160, 80, 80, 81, 82, 83, 84, 85);
EX_WGMMA(192, 96, 96, 97, 98, 99, 100, 101);
EX_WGMMA(224, 112, 112, 113, 114, 115, 116, 117);
EX_WGMMA(256, 128, 128, 129, 130, 131, 132, 133);
// clang-format on

// Wgmma<128>::bf16, but overwriting `d`. It begins attention's scores.
__device__ __forceinline__ void wgmma_n128_anew(float* d, uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" EX_NAMES64
               "}, %64, %65, 0, 1, 1, 0, 0;"
               : EX_SUMS64
               : "l"(a), "l"(b));
}

__device__ __forceinline__ void wgmma_n128_anew(float* d, const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" EX_NAMES64
               "}, {%64, %65, %66, %67}, %68, 0, 1, 1, 0;"
               : EX_SUMS64
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// A from registers, by a B that is N-major, as attention's values are. The stride in B's descriptor leads
// to the next 8 of K, and its leading offset to the next 64 columns, which are kBlockPitch bytes on.
template <int kWidth, int kBlockPitch>
__device__ __forceinline__ void wgmma_transposed_b(float* d, const uint32_t* a, uint64_t b) {
  b |= uint32_t{kBlockPitch / 16} << 16;
  if constexpr (kWidth == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" EX_NAMES32
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : EX_SUMS32
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    static_assert(kWidth == 128);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" EX_NAMES64
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : EX_SUMS64
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

}  // namespace expertly::ptx
