// What this process may use of its machine, within the limits of its cgroup and of those above it.
#pragma once

#include <filesystem>

#include "core/runtime.h"

namespace expertly {

// `root` is where /proc and /sys are. The page cache counts as free, since the kernel gives it up.
Runtime::MemoryInfo host_memory(const std::filesystem::path& root = "/");

// The cores of its affinity mask, or its CPU quota rounded up if that is less.
int host_cores(const std::filesystem::path& root = "/");

}  // namespace expertly
