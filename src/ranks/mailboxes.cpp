#include "ranks/mailboxes.h"

#include <atomic>
#include <map>
#include <mutex>
#include <random>

#include "core/check.h"

namespace expertly {
namespace {

constexpr double kLongestTimeout = 300;  // the kernel's other waits must outlast it

// The mailboxes of this process's ranks. Their ids are random, so that no other process has the same.
class Directory {
 public:
  uint64_t add(const std::shared_ptr<const IpcMemory>& memory) {
    const uint64_t id = uint64_t{std::random_device()()} << 32 | std::random_device()();
    const std::scoped_lock lock(mutex_);
    std::erase_if(memories_, [](const auto& entry) { return entry.second.expired(); });
    memories_[id] = memory;
    return id;
  }

  // Null if it is another process's, or gone.
  std::shared_ptr<const IpcMemory> find(uint64_t id) {
    const std::scoped_lock lock(mutex_);
    const auto found = memories_.find(id);
    return found == memories_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const IpcMemory>> memories_;
};

Directory& directory() {
  static Directory directory;
  return directory;
}

}  // namespace

Mailboxes::Mailboxes(const Collective& collective, const Mailbox::Shape& shape) : shape_(shape) {
  EX_CHECK(collective.size <= kMaxPeers, "the mega backend joins at most {} ranks, and there are {}",
           kMaxPeers, collective.size);
  EX_CHECK(collective.peer_timeout > 0 && collective.peer_timeout <= kLongestTimeout,
           "peer_timeout is {}, and must be above 0 and at most {}", collective.peer_timeout,
           kLongestTimeout);
  const Runtime& runtime = Runtime::of(collective.device);
  const Handle entered = runtime.enter();
  const Mailbox layout = Mailbox::of(shape);
  own_ = std::make_shared<const IpcMemory>(IpcMemory::create(collective.device, layout.bytes));
  id_ = directory().add(own_);
  missing_ = runtime.allocate_host(sizeof(int));
  peers_ = {.rank = collective.rank,
            .size = collective.size,
            .timeout_ns = static_cast<int64_t>(collective.peer_timeout * 1e9),
            .missing = static_cast<int*>(missing_.get()),
            .layout = layout};
  *peers_.missing = -1;

  std::vector<int> empty(layout.rows / sizeof(int), -1);
  std::fill_n(empty.begin(), layout.ids / sizeof(int), 0);
  runtime.copy(own_->memory.get(), empty.data(), layout.rows, nullptr);
  runtime.synchronize(nullptr);
}

Mailboxes::Address Mailboxes::address() const {
  Address address{id_};
  own_->handle.copy(address.handle.data(), address.handle.size() - 1);
  return address;
}

void Mailboxes::open(std::span<const Address> addresses) {
  for (int peer = 0; peer < peers_.size; ++peer) {
    const Address& address = addresses[peer];
    const std::shared_ptr<const IpcMemory> local = directory().find(address.id);
    try {
      if (local) local->admit(own_->device);
      opened_.push_back(local ? local->memory
                              : IpcMemory::open_on(own_->device, address.handle.data()).memory);
    } catch (const Error& error) {
      fail(
          "the mega backend needs GPUs of one machine that reach each other's memory, and rank {} cannot "
          "reach rank {}: {}",
          peers_.rank, peer, error.what());
    }
    peers_.mailboxes[peer] = static_cast<std::byte*>(opened_.back().get());
    // Processes take turns on a GPU, but the kernels of one process run side by side.
    peers_.sharers += local && peer != peers_.rank && local->device == own_->device;
  }
}

std::string Mailboxes::failure() const {
  const int missing = std::atomic_ref(*peers_.missing).load();
  if (missing < 0) return {};
  return fmt::format(
      "rank {} waited {} s in vain for rank {}, which is lost, late or in another call: the ranks "
      "must be connected and loaded again",
      peers_.rank, static_cast<double>(peers_.timeout_ns) / 1e9, missing);
}

}  // namespace expertly
