#pragma once

#include <vector>

#include "core/memory.h"
#include "expertly/collective.h"
#include "ops/backend.h"
#include "ranks/mailboxes.h"
#include "ranks/share.h"

namespace expertly {

using Transfers = std::vector<Collective::Transfer>;

// What the ranks of one model do together. By default there is one rank, and none of this costs anything.
//
// The ranks form attention groups of equal size, by default just one. rank(), size(), shares and sums are
// those of this rank's group, which is all that mixers and dense MLPs need to know. Experts use all().
class Ranks {
 public:
  Ranks() = default;
  Ranks(std::shared_ptr<Collective> collective, Device device, const Backend& backend,
        std::optional<int> attention_ranks = {});

  int rank() const { return link_ ? link_->collective->rank % size_ : 0; }
  int size() const { return size_; }
  int group() const { return link_ ? link_->collective->rank / size_ : 0; }
  int groups() const { return link_ ? link_->collective->size / size_ : 1; }
  Ranks all() const;  // as one group
  bool capturable() const { return !link_ || link_->collective->capturable(); }
  Share share(int total, int unit = 1) const { return Share::of(total, unit, rank(), size()); }

  // Every rank's y becomes the sum of those of the first `parts` ranks. Each element is summed in their
  // order, so its bits depend on neither `count` nor its place.
  void all_reduce(Program& program, bf16* y, int64_t count, int parts) const;

  // As Collective::exchange, whose peers count all ranks. Empty transfers are left out.
  void exchange(Program& program, Transfers sends, Transfers receives) const;

  // Null unless they were opened.
  std::shared_ptr<const Mailboxes> mailboxes() const { return link_ ? link_->mailboxes : nullptr; }
  uint32_t layer() const { return link_->layer; }  // tells this user of the mailboxes from the others
  std::string failure() const { return mailboxes() ? mailboxes()->failure() : ""; }
  void require_peers() const;

  // The rest waits for the other ranks, of every group.

  // If the work throws on any rank, this throws on all. The work itself must not involve the others.
  void all_or_none(const std::function<void()>& work) const;
  int64_t all_min(int64_t value) const;
  std::vector<std::string> all_gather(std::string_view own) const;  // each rank's, whatever their lengths
  void open_mailboxes(const std::optional<Mailbox::Shape>& shape) const;  // all must want the same, or none

 private:
  struct Link {
    std::shared_ptr<Collective> collective;
    const Backend* backend;
    Handle stream;
    Memory notes;
    std::shared_ptr<const Mailboxes> mailboxes;
    uint32_t layer = 0;
  };

  template <class Note>
  std::vector<Note> gather(const Note& own) const;
  void gather(const void* own, void* all, size_t bytes) const;

  std::shared_ptr<Link> link_;
  int size_ = 1;
};

}  // namespace expertly
