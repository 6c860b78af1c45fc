// How the ranks of one model or layer reach each other. docs/parallel.md says what each rank holds.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "expertly/error.h"
#include "expertly/tensor.h"

namespace expertly {

class Mailboxes;

// One rank's end of a group. It only moves bytes, between buffers on its device and in a stream's order:
// sums are the engine's own, so their bits do not depend on the library. Every rank makes the same calls.
class Collective {
 public:
  Collective(int rank, int size, Device device) : rank(rank), size(size), device(device) {}
  virtual ~Collective() = default;

  // Block r of `to` becomes rank r's `from`. A block has `bytes`.
  virtual void all_gather(const void* from, void* to, size_t bytes, Stream stream) = 0;

  // Block r of `to` becomes block `rank` of rank r's `from`.
  virtual void all_to_all(const void* from, void* to, size_t bytes, Stream stream) = 0;

  // False if the calls wait for the stream, so that no graph can hold them.
  virtual bool capturable() const { return true; }

  struct Transfer {
    int peer;  // which may be this rank
    void* data;
    size_t bytes;  // never 0
  };

  // Sends and receives all at once. Only the ranks that are named take part, and what one sends to another is
  // received in that order. Only an engine with several attention groups calls it.
  virtual void exchange(std::span<const Transfer> /*sends*/, std::span<const Transfer> /*receives*/,
                        Stream /*stream*/) {
    throw Error("attention_ranks needs a collective that has exchange()");
  }

  const int rank, size;
  const Device device;

  // How long the mega backend's kernel waits for another rank, in seconds. Set it before making a layer.
  double peer_timeout = 20;

 private:
  friend class Ranks;
  std::vector<std::shared_ptr<Mailboxes>> mailboxes_;  // which the group's layers share
};

// How ranks find each other: through any store that they all see. Each group needs keys of its own.
struct Rendezvous {
  int rank = 0, size = 1;
  std::function<void(const std::string& key, const std::string& value)> set;
  std::function<std::string(const std::string& key)> get;  // waits for the key
};

// For ranks with a GPU each. It loads libnccl.so.2.
std::shared_ptr<Collective> connect_nccl(const Rendezvous& rendezvous, Device device);

// For ranks on CPUs, which listen on `address`. It is in the library expertly_gloo.
std::shared_ptr<Collective> connect_gloo(const Rendezvous& rendezvous, const std::string& address);

}  // namespace expertly
