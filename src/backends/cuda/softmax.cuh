// The parts of an online softmax, in base 2. Every rounding is spelt out, so all kernels give the same bits.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "backends/ptx/registers.cuh"

namespace expertly::gpu {

constexpr float kLog2E = 1.44269504F;

// A running maximum and denominator: the weights so far add up to sum * 2^top.
struct alignas(8) SoftmaxState {
  float top, sum;

  // The state before any key. Its top is finite, so that no difference is NaN.
  __device__ static SoftmaxState none() { return {-1e30F, 0}; }

  __device__ static SoftmaxState of_sink(const float* sinks, int head) {
    return sinks ? SoftmaxState{fmaxf(__fmul_rn(sinks[head], kLog2E), none().top), 1} : none();
  }

  // Returns what the weights so far must be multiplied by; the sum is the caller's to change.
  __device__ float raise(float seen) {
    const float before = top;
    top = fmaxf(top, seen);
    return ptx::exp2_approx(__fsub_rn(before, top));
  }

  __device__ float weight(float score) const { return ptx::exp2_approx(__fsub_rn(score, top)); }
  __device__ float normalized(float value) const { return __fmul_rn(value, __fdividef(1, sum)); }
};

// Adds one softmax to another. The constructor merges their states, and each call one of their weighted sums.
class Merge {
 public:
  __device__ Merge(SoftmaxState& total, SoftmaxState part) {
    const float decay = ptx::exp2_approx(-fabsf(__fsub_rn(total.top, part.top)));
    keep_ = part.top > total.top ? decay : 1;
    add_ = part.top > total.top ? 1 : decay;
    total.top = fmaxf(total.top, part.top);
    (*this)(total.sum, part.sum);
  }

  __device__ void operator()(float& total, float part) const {
    total = fmaf(part, add_, __fmul_rn(total, keep_));
  }

 private:
  float keep_, add_;
};

// Some columns of one row's softmax over some of the keys.
template <int kColumns>
struct Partial {
  struct alignas(sizeof(float) * min(kColumns, 4)) Values {
    float at[kColumns];
  };

  SoftmaxState state;
  Values values{};

  __device__ static Partial load(const SoftmaxState* state, const float* values) {
    return {*state, *reinterpret_cast<const Values*>(values)};
  }

  // Adds part(0) to part(kCount - 1) in order. It loads all before it uses any, so that the loads overlap.
  template <int kCount, class Load>
  __device__ void add(const Load& part) {
    Partial parts[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) parts[i] = part(i);
#pragma unroll
    for (const Partial& each : parts) {
      const Merge merge(state, each.state);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) merge(values.at[i], each.values.at[i]);
    }
  }

  template <int kBatch, class Load>
  __device__ void add(int count, const Load& part) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch)
      add<kBatch>([&](int i) { return first + i < count ? part(first + i) : Partial{SoftmaxState::none()}; });
  }

  // As store() rounds them.
  __device__ Values outputs() const {
    Values shares;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) shares.at[i] = nearest_bf16(state.normalized(values.at[i]));
    return shares;
  }

  __device__ void store(bf16* y) const { store(y, outputs()); }

  __device__ static void store(bf16* y, const Values& outputs) {
    struct alignas(sizeof(bf16) * kColumns) {
      __nv_bfloat16 at[kColumns];
    } shares;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) shares.at[i] = __float2bfloat16_rn(outputs.at[i]);
    *reinterpret_cast<decltype(shares)*>(y) = shares;
  }
};

}  // namespace expertly::gpu
