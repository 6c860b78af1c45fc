#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/check.h"

namespace expertly {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

File::File(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  EX_CHECK(descriptor_ >= 0, "cannot open {}: {}", name(), last_error());
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("{} is not a file", name());
  }
  size_ = status.st_size;
}

File::~File() { close(descriptor_); }

void File::read(size_t offset, size_t bytes, void* to) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, static_cast<off_t>(offset + done));
    if (got < 0 && errno == EINTR) continue;
    EX_CHECK(got >= 0, "cannot read {}: {}", name(), last_error());
    EX_CHECK(got > 0, "{} is truncated: it ends before byte {}", name(), offset + bytes);
    done += got;
  }
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace expertly
