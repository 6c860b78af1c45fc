#pragma once

#include <span>

#include "weights/slots.h"

namespace expertly {

// Which pieces of which slots can be trusted, and which the open refit has written.
class Coverage {
 public:
  explicit Coverage(const SlotTable& table);

  void record(const Write& write);
  bool touched() const { return touched_; }

  // Whether the slot's codes and scales came as they are, rather than from floats.
  bool arrived_quantized(int slot) const {
    return (states_[slot].fresh & kCodes) && !states_[slot].from_floats;
  }

  // Throws, with names, unless the pieces recorded so far make a valid refit.
  void check(bool partial) const;

  // The same for a whole refit, which may hold no piece twice. Nothing is recorded.
  void rehearse(std::span<const Write> writes, bool partial) const;

  void commit();
  void doubt();   // what the refit wrote can no longer be trusted
  void forget();  // the weights' memory was given back

  // Names some pieces that cannot be trusted. Empty if there are none.
  std::string describe_gaps() const;

 private:
  struct State {
    Pieces held = 0, fresh = 0;
    bool from_floats = false;
  };

  template <class Lacking>
  std::string describe(const Lacking& lacking) const;

  const SlotTable* table_;
  std::vector<State> states_;
  bool touched_ = false;
};

// Throws unless the tensors would load into the table, and fill it.
void require_whole(const SlotTable& table, std::span<const Incoming> tensors);

}  // namespace expertly
