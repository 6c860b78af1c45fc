#pragma once

namespace expertly::cpu {

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}
#endif

// Runs portable code with wider vectors than the build may assume, and with fmaf and rint as instructions.
// The compiler neither reorders nor contracts arithmetic, so the bits are the same either way.
template <class Body>
void vectorise(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body);
#endif
  body();
}

}  // namespace expertly::cpu
