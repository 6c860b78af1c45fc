#include "expertly/refit.h"

#include <utility>

#include "core/check.h"
#include "weights/store.h"

namespace expertly {

Refit::Refit(std::shared_ptr<WeightStore> store, bool partial) : store_(std::move(store)) {
  store_->begin(partial);
}

Refit::~Refit() { abandon("it was never committed"); }

void Refit::load(std::span<const NamedTensor> bucket) {
  EX_CHECK(store_, "this refit is over; open a new one");
  try {
    store_->load(as_incoming(bucket));
  } catch (...) {
    if (!store_->refitting()) store_.reset();
    throw;
  }
}

void Refit::commit() {
  EX_CHECK(store_, "this refit is over; open a new one");
  std::exchange(store_, nullptr)->commit();
}

void Refit::abandon(const std::string& reason) noexcept {
  if (store_) std::exchange(store_, nullptr)->abandon(reason);
}

}  // namespace expertly
