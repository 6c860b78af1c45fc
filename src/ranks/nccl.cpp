// NCCL is found at run time, so the few parts of its stable interface that are used are declared here.
#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <future>
#include <thread>

#include "core/check.h"
#include "core/memory.h"
#include "expertly/collective.h"

namespace expertly {
namespace {

using Communicator = void*;
struct UniqueId {
  std::array<char, 128> bytes;
};
constexpr int kUint8 = 1;
constexpr std::chrono::seconds kAbortPatience{3};

void* nccl_symbol(const char* name) {
  void* library = dlopen("libnccl.so.2", RTLD_NOW);  // and never closed
  EX_CHECK(library, "several GPUs need NCCL, which cannot be loaded: {}", dlerror());
  void* symbol = dlsym(library, name);
  EX_CHECK(symbol, "this NCCL is too old: it lacks {}", name);
  return symbol;
}

// One of NCCL's functions, which throws when it fails.
template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), address_(reinterpret_cast<int (*)(Args...)>(nccl_symbol(name))) {}

  int unchecked(Args... args) const { return address_(args...); }

  void operator()(Args... args) const {
    const int status = address_(args...);
    if (status == 0) return;
    fail_device("NCCL failed in {}: {}; NCCL_DEBUG=WARN says more", name_,
                reinterpret_cast<const char* (*)(int)>(nccl_symbol("ncclGetErrorString"))(status));
  }

 private:
  const char* name_;
  int (*address_)(Args...);
};

class Nccl final : public Collective {
 public:
  Nccl(const Rendezvous& rendezvous, Device device) : Collective(rendezvous.rank, rendezvous.size, device) {
    UniqueId id{};
    if (rank == 0) {
      Function<UniqueId*>{"ncclGetUniqueId"}(&id);
      rendezvous.set("nccl", {id.bytes.data(), id.bytes.size()});
    }
    rendezvous.get("nccl").copy(id.bytes.data(), id.bytes.size());
    Function<Communicator*, int, UniqueId, int>{"ncclCommInitRank"}(&communicator_, size, id, rank);
  }

  // ncclCommDestroy could wait for a dead rank. ncclCommAbort waits for every graph that captured the
  // communicator, and a user's may outlive it, so that call is left to finish on its own thread.
  ~Nccl() override {
    try {
      std::packaged_task<int()> task(
          [abort = abort_, communicator = communicator_] { return abort.unchecked(communicator); });
      const std::future<int> aborted = task.get_future();
      std::thread(std::move(task)).detach();
      aborted.wait_for(kAbortPatience);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): with no thread, the communicator leaks
    }
  }

  void all_gather(const void* from, void* to, size_t bytes, Stream stream) override {
    all_gather_(from, to, bytes, kUint8, communicator_, stream);
  }

  void all_to_all(const void* from, void* to, size_t bytes, Stream stream) override {
    group_start_();
    for (int peer = 0; peer < size; ++peer) {
      send_(static_cast<const std::byte*>(from) + peer * bytes, bytes, kUint8, peer, communicator_, stream);
      receive_(static_cast<std::byte*>(to) + peer * bytes, bytes, kUint8, peer, communicator_, stream);
    }
    group_end_();
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Stream stream) override {
    group_start_();
    for (const auto& [peer, data, bytes] : sends) send_(data, bytes, kUint8, peer, communicator_, stream);
    for (const auto& [peer, data, bytes] : receives)
      receive_(data, bytes, kUint8, peer, communicator_, stream);
    group_end_();
  }

 private:
  Function<const void*, void*, size_t, int, Communicator, Stream> all_gather_{"ncclAllGather"};
  Function<const void*, size_t, int, int, Communicator, Stream> send_{"ncclSend"};
  Function<void*, size_t, int, int, Communicator, Stream> receive_{"ncclRecv"};
  Function<> group_start_{"ncclGroupStart"}, group_end_{"ncclGroupEnd"};
  Function<Communicator> abort_{"ncclCommAbort"};
  Communicator communicator_ = nullptr;
};

}  // namespace

std::shared_ptr<Collective> connect_nccl(const Rendezvous& rendezvous, Device device) {
  // NCCL would register the buffers that a graph captures, and keep using their pages after sleep() unmaps
  // them.
  setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  EX_CHECK(device.is_gpu(), "NCCL needs a GPU, and the device is {}", device.name());
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  auto nccl = std::make_shared<Nccl>(rendezvous, device);

  // NCCL takes its buffers at the first use, which must come before the KV cache is sized.
  constexpr size_t kBlock = size_t{1} << 20;
  const Memory from(device, kBlock * nccl->size), to(device, kBlock * nccl->size);
  nccl->all_gather(from.data(), to.data(), kBlock, nullptr);
  nccl->all_to_all(from.data(), to.data(), kBlock, nullptr);
  runtime.synchronize(nullptr);
  return nccl;
}

}  // namespace expertly
