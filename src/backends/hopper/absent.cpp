#include "core/check.h"
#include "core/runtime.h"
#include "ops/backend.h"

namespace expertly {

const Backend& hopper_backend() { fail("the hopper backend is not available: {}", why_no_gpu(0)); }
const Backend& mega_backend() { fail("the mega backend is not available: {}", why_no_gpu(0)); }
const Backend& fastest_gpu_backend() { return hopper_backend(); }

}  // namespace expertly
