// What comes between the router and the experts' GEMMs. The parts are independent, so they share a launch.
#pragma once

#include "backends/cuda/dispatch.h"

namespace expertly::hopper {

// Any part may be empty.
struct PrepareOp {
  RouteOp route{};  // can_choose() must accept it
  const float* logits = nullptr;
  gpu::QuantizeOp quantize{};
  int* counters = nullptr;  // to be cleared
  int counter_count = 0;
};

void prepare_experts(const PrepareOp& op, Stream stream);

}  // namespace expertly::hopper
