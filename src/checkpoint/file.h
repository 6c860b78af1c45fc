#pragma once

#include <filesystem>

namespace expertly {

// A file that is read, never mapped: one that shrinks meanwhile gives an error rather than a signal.
class File {
 public:
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  std::string name() const { return path_.string(); }
  size_t size() const { return size_; }
  void read(size_t offset, size_t bytes, void* to) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  size_t size_ = 0;
};

// Unlike std::filesystem::exists, true for a broken link, so that opening it reports the trouble.
bool is_listed(const std::filesystem::path& path);

}  // namespace expertly
