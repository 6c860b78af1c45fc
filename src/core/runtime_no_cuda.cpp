#include "core/check.h"
#include "core/runtime.h"

namespace expertly {

std::string why_no_gpu(int /*index*/) { return "Expertly was built without CUDA (no nvcc 12.8 or later)"; }

Runtime& gpu_runtime(int index) { fail("cannot use device 'cuda:{}': {}", index, why_no_gpu(index)); }

}  // namespace expertly
