// Calls into CUDA that throw on failure. The driver is found at run time, never linked.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace expertly {

void check_cuda(cudaError_t status, const char* what);
void check_cuda(CUresult status, const char* what);
void* driver_symbol(const char* name);

// Of the thread's current device.
int multiprocessor_count();

}  // namespace expertly

#define EX_CUDA(call) ::expertly::check_cuda(call, #call)

#define EX_DRIVER(function)                                                                      \
  ([] {                                                                                          \
    static const auto found = reinterpret_cast<decltype(&(function))>(driver_symbol(#function)); \
    return found;                                                                                \
  }())
