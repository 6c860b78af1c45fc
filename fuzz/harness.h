// A target may throw expertly::Error. Any other exception, a sanitizer's report or a broken promise is a
// fault.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "expertly/error.h"

namespace expertly::fuzz {

// Each target defines this.
void run(std::string_view input);

inline void promise(bool kept, const char* what) {
  if (kept) return;
  std::fprintf(stderr, "broken promise: %s\n", what);
  std::abort();
}

// A checkpoint's folder, which lasts for one input.
class Folder {
 public:
  Folder() { std::filesystem::create_directory(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  void write(const char* name, std::string_view bytes) const { std::ofstream(path / name) << bytes; }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("expertly-fuzz-" + std::to_string(getpid()));
};

inline bool mentions(std::string_view input, std::string_view word) {
  return input.find(word) != std::string_view::npos;
}

}  // namespace expertly::fuzz
