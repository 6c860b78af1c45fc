#include "core/host.h"

#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <vector>

#include "core/common.h"

namespace expertly {
namespace {

using Path = std::filesystem::path;

// The number after `key` in a kernel file; with no key, the file's first. "max" and -1 mean no limit.
std::optional<size_t> read_number(const Path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional<size_t>(number) : std::nullopt;
}

// The folders of the process's cgroups for a controller, from the top down, in both v1 and v2.
std::vector<Path> cgroups(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool v2 = controllers.empty();
    if (!v2 && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (v2 ? "" : controller));
    // A container's mount may begin part of the way down the path, so its first names are missing.
    for (const Path& name : Path(path).relative_path()) {
      std::error_code ignored;
      if (name != ".." && is_directory(folders.back() / name, ignored))
        folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

}  // namespace

Runtime::MemoryInfo host_memory(const Path& root) {
  const size_t total = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  Runtime::MemoryInfo info{read_number(root / "proc/meminfo", "MemAvailable:").value_or(total >> 10) << 10,
                           total};
  for (const Path& group : cgroups(root, "memory")) {
    const Path stat = group / "memory.stat";
    size_t used = 0;
    // v1 has the first two. It has a "shmem" too, which its total_shmem includes.
    if (const auto v1 = read_number(stat, "total_rss")) {
      used = *v1 + read_number(stat, "total_shmem").value_or(0);
    } else {
      used = read_number(stat, "anon").value_or(0) + read_number(stat, "shmem").value_or(0);
    }
    for (const auto& limit :
         {read_number(group / "memory.max"), read_number(group / "memory.high"),
          read_number(group / "memory.limit_in_bytes"), read_number(stat, "hierarchical_memory_limit")}) {
      if (limit) info = {min(info.free, *limit - min(used, *limit)), min(info.total, *limit)};
    }
  }
  return info;
}

int host_cores(const Path& root) {
  cpu_set_t mask;
  int64_t cores =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  for (const Path& group : cgroups(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) cores = min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(max<int64_t>(cores, 1));
}

}  // namespace expertly
