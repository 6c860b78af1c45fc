// Hands out the numbers of the experts' tasks, so that the kernel finishes on any number of SMs.
//
// Block b's first task is number b, if that is among the guessed ones. The others come in order from one
// counter. A block may never start while others wait for it, so before its first task that can wait, each
// block takes over the guesses that nobody has. Whatever it then waits for is in the hands of a running
// block.
#pragma once

#include "backends/hopper/narrow/ring.cuh"

namespace expertly::hopper::narrow {

// A whole warp calls each function. begin() and draw() only ask, and take() waits for the answer.
class Queue {
 public:
  __device__ explicit Queue(const LayerParams& params) : params_(params) {}

  __device__ __forceinline__ void begin() {
    if (blockIdx.x >= params_.guessed_tasks) return draw();
    answer_ = claim(static_cast<int>(blockIdx.x));
  }

  // Follows begin().
  __device__ bool has_guess() const { return !drawn_ && !uniform(answer_); }

  __device__ __forceinline__ void draw() {
    ptx::draw_if(!drawn_ & lane() == 0, params_.counters, answer_);
    drawn_ = true;
  }

  // Tasks from `first_waiting` on need earlier ones.
  __device__ __forceinline__ int take(int first_waiting) {
    const int number = params_.guessed_tasks + uniform(answer_);
#pragma unroll 1
    while (number >= first_waiting && !swept_) {
      const int left = unclaimed_guess();
      swept_ = left < 0;
      if (!swept_ && !uniform(claim(left))) return left;  // the drawn number stays for later
    }
    drawn_ = false;
    return number;
  }

 private:
  __device__ int* flags() const { return params_.counters + kFirstFlag; }

  // Tells the first lane whether another block was sooner.
  __device__ int claim(int guess) const {
    int earlier = 0;
    ptx::draw_if(lane() == 0, flags() + guess, earlier);
    return earlier;
  }

  // Returns -1 if there is none.
  __device__ __forceinline__ int unclaimed_guess() const {
    int found = -1;
#pragma unroll
    for (int first = 0; first < kMaxGuesses; first += 32) {
      const int guess = first + lane();
      if (!ptx::load_past_l1(flags() + guess) & guess < params_.guessed_tasks) found = guess;
    }
    return __reduce_max_sync(gpu::kAllLanes, found);
  }

  const LayerParams& params_;
  int drawn_ = false, swept_ = false;  // a bool could not be in a uniform register
  int answer_ = 0;                     // in the first lane
};

}  // namespace expertly::hopper::narrow
