#include "core/host.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

namespace expertly::testing {
namespace {

constexpr size_t kMiB = 1 << 20;

// A machine's /proc and /sys, with 100 MiB available.
class Host : public ::testing::Test {
 protected:
  Host() { write("proc/meminfo", "MemTotal: 999999 kB\nMemAvailable: 102400 kB\n"); }
  ~Host() override { remove_all(root); }

  void write(const std::string& file, const std::string& text) const {
    create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }
  static std::string mib(size_t count) { return std::to_string(count * kMiB); }

  std::filesystem::path root = ::testing::TempDir() + "expertly-host-" + std::to_string(getpid());
};

TEST_F(Host, HasWhatIsAvailableWithNoLimits) {
  write("proc/self/cgroup", "4:memory:/\n3:cpu,cpuacct:/\n0::/\n");
  const int cores = host_cores(root);
  write("sys/fs/cgroup/memory.max", "max\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(host_memory(root).free, 100 * kMiB);
  EXPECT_EQ(host_cores(root), cores);
}

TEST_F(Host, TakesTheTightestOfNestedGroups) {
  write("proc/self/cgroup", "0::/slice/job/step\n");
  write("sys/fs/cgroup/slice/memory.max", mib(80));
  write("sys/fs/cgroup/slice/memory.stat", "anon " + mib(50) + "\nfile " + mib(25) + "\nshmem " + mib(10));
  write("sys/fs/cgroup/slice/job/memory.max", mib(40));
  write("sys/fs/cgroup/slice/job/memory.stat", "anon " + mib(5));
  write("sys/fs/cgroup/slice/job/cpu.max", "50000 100000\n");
  write("sys/fs/cgroup/slice/job/step/memory.max", "max\n");
  EXPECT_EQ(host_memory(root).free, 20 * kMiB);
  EXPECT_EQ(host_memory(root).total, 40 * kMiB);
  EXPECT_EQ(host_cores(root), 1);
}

TEST_F(Host, FindsAVersionOneGroupUnderAContainersMount) {
  write("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/abc/inner\n3:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", mib(90));
  write("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", mib(30));
  write("sys/fs/cgroup/memory/inner/memory.stat",
        "rss 1\nshmem 1\ntotal_rss " + mib(8) + "\ntotal_shmem " + mib(2));
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(host_memory(root).free, 20 * kMiB);
  EXPECT_EQ(host_cores(root), 1);
}

}  // namespace
}  // namespace expertly::testing
