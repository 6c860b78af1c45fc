// Ranks as processes of one machine, which hand each other bytes through files.
#pragma once

#include <filesystem>
#include <fstream>
#include <thread>

#include "core/check.h"
#include "core/runtime.h"
#include "expertly/collective.h"

namespace expertly::testing {

class FileCollective final : public Collective {
 public:
  FileCollective(std::filesystem::path folder, int rank, int size, Device device)
      : Collective(rank, size, device), folder_(std::move(folder)) {}

  void all_gather(const void* from, void* to, size_t bytes, Stream stream) override {
    const Runtime& runtime = Runtime::of(device);
    std::vector<char> all(bytes * size);
    runtime.copy(all.data(), from, bytes, stream);
    runtime.synchronize(stream);
    ++calls_;
    const auto length = static_cast<std::streamsize>(bytes);
    std::ofstream(file_of(rank) += ".part").write(all.data(), length);
    std::filesystem::rename(file_of(rank) += ".part", file_of(rank));
    for (int peer = 0; peer < size; ++peer) {
      for (int tries = 0; !std::filesystem::exists(file_of(peer)); ++tries) {
        EX_CHECK(tries < 30'000, "rank {} waited in vain", rank);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      std::ifstream(file_of(peer)).read(&all[peer * bytes], length);
    }
    runtime.copy(to, all.data(), all.size(), stream);
    runtime.synchronize(stream);
  }

  void all_to_all(const void* /*from*/, void* /*to*/, size_t /*bytes*/, Stream /*stream*/) override {
    fail("these ranks only gather");
  }

  bool capturable() const override { return false; }

 private:
  std::filesystem::path file_of(int peer) const { return folder_ / fmt::format("{}_{}", calls_, peer); }

  std::filesystem::path folder_;
  int calls_ = 0;
};

}  // namespace expertly::testing
