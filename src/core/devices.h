#pragma once

#include <string>

namespace expertly {

// Why "auto" takes the CPU although NVIDIA's driver is installed. Empty if it takes a GPU, or none is in
// sight. Defined by runtime_cuda.cpp or, in a build without CUDA, by runtime_no_cuda.cpp.
std::string why_gpu_is_passed_over();

}  // namespace expertly
