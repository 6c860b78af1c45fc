#include "weights/coverage.h"

#include <algorithm>

#include "core/check.h"

namespace expertly {

Coverage::Coverage(const SlotTable& table) : table_(&table), states_(table.slots().size()) {
  for (size_t i = 0; i < states_.size(); ++i) {
    if (table.slots()[i].kind == Slot::Kind::optional) states_[i].held = kCodes;
  }
}

void Coverage::record(const Write& write) {
  State& state = states_[write.slot];
  touched_ = true;
  if (write.pieces & kMatrix) {
    // A scale that follows float weights replaces the one that they were quantised with.
    if (state.from_floats) state.fresh &= ~kMatrix;
    state.from_floats = (write.pieces & kCodes) && is_wide_float(write.dtype);
  }
  state.fresh |= write.pieces;
}

// lacking(slot, its state) gives the pieces to name.
template <class Lacking>
std::string Coverage::describe(const Lacking& lacking) const {
  constexpr size_t kNamed = 3;
  const std::vector<Slot>& slots = table_->slots();
  const auto lacks = [&](int i) -> Pieces { return lacking(slots[i], states_[i]); };
  std::vector<std::string> names;
  size_t count = 0;
  for (int i = 0; i < std::ssize(slots); ++i) {
    if (!lacks(i) || ++count > kNamed) continue;
    names.push_back(slots[i].tensor_name(lacks(i)));
    const auto run = std::ranges::find(table_->fused(), i, &SlotRun::first);
    if (run != table_->fused().end() && lacks(i + run->experts * run->parts - 1))
      names.back() += fmt::format(" (or the fused {})", run->module);
  }
  return fmt::format("{}{}", fmt::join(names, ", "),
                     count > kNamed ? fmt::format(" and {} more", count - kNamed) : "");
}

void Coverage::check(bool partial) const {
  const std::string unpaired = describe([](const Slot& slot, const State& state) {
    return state.fresh & kMatrix ? slot.pieces() & kMatrix & ~state.fresh : 0;
  });
  EX_CHECK(unpaired.empty(), "a quantised weight and its scales must come together; missing: {}", unpaired);
  if (partial) return;
  const std::string missing = describe([](const Slot& slot, const State& state) {
    return slot.pieces() & ~state.fresh & ~(slot.keeps_its_value() ? state.held : 0);
  });
  EX_CHECK(missing.empty(), "missing tensors: {}", missing);
}

void Coverage::rehearse(std::span<const Write> writes, bool partial) const {
  Coverage rehearsal = *this;
  std::unordered_map<int64_t, const Incoming*> senders;  // by slot and first piece
  for (const Write& write : writes) {
    const auto [first, unique] =
        senders.emplace(int64_t{write.slot} << 8 | (write.pieces & -write.pieces), write.from);
    EX_CHECK(unique, "tensors {} and {} hold the same weights", first->second->name, write.from->name);
    rehearsal.record(write);
  }
  rehearsal.check(partial);
}

void Coverage::commit() {
  for (State& state : states_) state = {static_cast<Pieces>(state.held | state.fresh)};
  touched_ = false;
}

void Coverage::doubt() {
  for (State& state : states_)
    state = {static_cast<Pieces>(state.held & ~(state.fresh | (state.fresh & kMatrix ? kMatrix : 0)))};
  touched_ = false;
}

void Coverage::forget() {
  for (size_t i = 0; i < states_.size(); ++i) {
    if (!table_->slots()[i].keeps_its_value()) states_[i] = {};
  }
}

std::string Coverage::describe_gaps() const {
  return describe([](const Slot& slot, const State& state) { return slot.pieces() & ~state.held; });
}

void require_whole(const SlotTable& table, std::span<const Incoming> tensors) {
  std::vector<Write> writes;
  for (const Incoming& tensor : tensors) std::ranges::copy(table.plan(tensor), std::back_inserter(writes));
  Coverage(table).rehearse(writes, false);
}

}  // namespace expertly
