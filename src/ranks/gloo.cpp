// A library of its own, so that nothing else needs Gloo in order to load.
#include <gloo/allgather.h>
#include <gloo/alltoall.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "expertly/collective.h"

namespace expertly {
namespace {

// A rank may wait this long while another loads. One that has died is noticed at once, by its socket.
constexpr std::chrono::minutes kPatience{30};

class Store final : public gloo::rendezvous::Store {
 public:
  explicit Store(Rendezvous rendezvous) : rendezvous_(std::move(rendezvous)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.set(key, {data.begin(), data.end()});
  }

  std::vector<char> get(const std::string& key) override {
    const std::string value = rendezvous_.get(key);
    return {value.begin(), value.end()};
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

 private:
  Rendezvous rendezvous_;
};

// Later releases share the store, where earlier ones borrow it.
template <class Context>
void connect(Context& context, const std::shared_ptr<Store>& store, const std::string& address) {
  auto device = gloo::transport::tcp::CreateDevice(address.c_str());
  if constexpr (requires { context.connectFullMesh(store, device); }) {
    context.connectFullMesh(store, device);
  } else {
    context.connectFullMesh(*store, device);
  }
}

template <class Work>
void checked(const char* failure, const Work& work) {
  try {
    work();
  } catch (const gloo::Exception& error) {
    fail_device("{}: {}", failure, error.what());
  } catch (const gloo::EnforceNotMet& error) {
    fail_device("{}: {}", failure, error.what());
  }
}

class Gloo final : public Collective {
 public:
  Gloo(const Rendezvous& rendezvous, const std::string& address)
      : Collective(rendezvous.rank, rendezvous.size, {}) {
    checked("Gloo cannot connect the ranks", [&] {
      context_ = std::make_shared<gloo::rendezvous::Context>(rank, size);
      connect(*context_, std::make_shared<Store>(rendezvous), address);
      context_->setTimeout(kPatience);
    });
  }

  // Gloo's destructor joins its thread, which a forked child lacks.
  ~Gloo() override {
    if (getpid() != pid_) new (std::nothrow) auto(std::move(context_));
  }

  void all_gather(const void* from, void* to, size_t bytes, Stream /*stream*/) override {
    run(gloo::allgather, from, bytes, to, bytes * size);
  }

  void all_to_all(const void* from, void* to, size_t bytes, Stream /*stream*/) override {
    run(gloo::alltoall, from, bytes * size, to, bytes * size);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                Stream /*stream*/) override {
    constexpr uint64_t kSlot = uint64_t{0x7F} << 56;  // Gloo's own collectives use the low prefixes
    with_peers([&] {
      std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> outgoing, incoming;
      for (const auto& [peer, data, bytes] : sends) {
        if (peer != rank)
          outgoing.emplace_back(context_->createUnboundBuffer(data, bytes))->send(peer, kSlot);
      }
      auto own = sends.begin();
      for (const auto& [peer, data, bytes] : receives) {
        if (peer != rank) {
          incoming.emplace_back(context_->createUnboundBuffer(data, bytes))->recv(peer, kSlot);
        } else {
          own = std::ranges::find(own, sends.end(), rank, &Transfer::peer);
          std::memcpy(data, own++->data, bytes);
        }
      }
      for (const auto& buffer : incoming) buffer->waitRecv();
      for (const auto& buffer : outgoing) buffer->waitSend();
    });
  }

 private:
  template <class Work>
  void with_peers(const Work& work) {
    // A forked child has the sockets, but not the thread that serves them.
    EX_CHECK(getpid() == pid_,
             "the ranks belong to the process that connected them, and this one is a fork of it");
    checked("another rank is lost", work);
  }

  template <class Options>
  void run(void (*operation)(Options&), const void* from, size_t sent, void* to, size_t received) {
    with_peers([&] {
      Options options(context_);
      options.setInput(static_cast<char*>(const_cast<void*>(from)), sent);
      options.setOutput(static_cast<char*>(to), received);
      operation(options);
    });
  }

  std::shared_ptr<gloo::rendezvous::Context> context_;
  pid_t pid_ = getpid();
};

}  // namespace

std::shared_ptr<Collective> connect_gloo(const Rendezvous& rendezvous, const std::string& address) {
  return std::make_shared<Gloo>(rendezvous, address);
}

}  // namespace expertly
