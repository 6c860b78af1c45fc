#include "core/check.h"
#include "core/runtime.h"
#include "ops/backend.h"

namespace expertly {

bool is_hopper(Device /*device*/) { return false; }
const Backend& cuda_backend() { fail("the cuda backend is not available: {}", why_no_gpu(0)); }
const Backend& hopper_backend() { fail("the hopper backend is not available: {}", why_no_gpu(0)); }
const Backend& mega_backend() { fail("the mega backend is not available: {}", why_no_gpu(0)); }
const Backend& fastest_gpu_backend() { return hopper_backend(); }

}  // namespace expertly
