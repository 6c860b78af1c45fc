// opaque() for pointers. The compiler works the address out here, and still knows which memory it is in.
#pragma once

#include "backends/ptx/registers.cuh"

namespace expertly::ptx {

template <class T>
__device__ __forceinline__ T* opaque_global(T* pointer) {
  return static_cast<T*>(__cvta_global_to_generic(opaque(__cvta_generic_to_global(pointer))));
}

template <class T>
__device__ __forceinline__ T* opaque_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(opaque(shared_address(pointer))));
}

}  // namespace expertly::ptx
