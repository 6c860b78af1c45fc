#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/ipc.h"
#include "expertly/collective.h"
#include "ops/peers.h"

namespace expertly {

// One rank's mailbox, and its mappings of the others'. ops/peers.h says what they are for.
class Mailboxes {
 public:
  // What a rank tells the others, for them to open its mailbox.
  struct Address {
    uint64_t id;                   // for ranks in the same process, which CUDA does not let open the handle
    std::array<char, 256> handle;  // for those in others
  };

  Mailboxes(const Collective& collective, const Mailbox::Shape& shape);

  const Mailbox::Shape& shape() const { return shape_; }
  Address address() const;
  void open(std::span<const Address> addresses);

  const Peers& peers() const { return peers_; }  // without what differs from call to call
  uint32_t next_layer() { return ++layers_; }

  // Empty until a kernel has waited for a peer in vain.
  std::string failure() const;

 private:
  Mailbox::Shape shape_;
  std::shared_ptr<const IpcMemory> own_;
  uint64_t id_;
  Handle missing_;
  std::vector<Handle> opened_;
  Peers peers_;
  uint32_t layers_ = 0;
};

}  // namespace expertly
