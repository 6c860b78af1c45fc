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
    Mailbox::Shape shape;
    uint64_t process;
    const IpcMemory* memory;  // for ranks in that process
    std::array<char, 256> handle;
  };

  Mailboxes(const Collective& collective, const Mailbox::Shape& shape);

  const Mailbox::Shape& shape() const { return shape_; }
  Address address() const;
  void open(std::span<const Address> addresses);

  Peers peers(int experts, int most_tokens) const;

  // Empty until a kernel has waited for a peer in vain.
  std::string failure() const;

 private:
  Mailbox::Shape shape_;
  IpcMemory own_;
  Handle missing_;
  std::vector<Handle> opened_;
  Peers peers_;
};

}  // namespace expertly
