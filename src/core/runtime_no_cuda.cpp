#include <unistd.h>

#include "core/check.h"
#include "core/devices.h"
#include "core/runtime.h"

namespace expertly {

std::string why_no_gpu(int /*index*/) { return "Expertly was built without CUDA (no nvcc 12.8 or later)"; }

std::string why_gpu_is_passed_over() { return access("/dev/nvidiactl", F_OK) == 0 ? why_no_gpu(0) : ""; }

Runtime& gpu_runtime(int index) { fail("cannot use device 'cuda:{}': {}", index, why_no_gpu(index)); }

}  // namespace expertly
