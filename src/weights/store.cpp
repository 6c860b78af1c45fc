#include "weights/store.h"

#include "checkpoint/names.h"
#include "core/check.h"
#include "core/parallel.h"

namespace expertly {
namespace {

// Of the exception being handled. A progress callback may throw anything.
std::string current_reason() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "it was interrupted";
  }
}

// Planning a matrix takes longer than quantising it on a GPU, so threads share a large bucket. A tensor that
// is refused is left without a plan, for the caller to find the first such in order.
std::vector<std::optional<std::vector<Write>>> try_planning(const SlotTable& table,
                                                            std::span<const Incoming> tensors) {
  constexpr int64_t kEach = 64;
  std::vector<std::optional<std::vector<Write>>> plans(tensors.size());
  const int64_t count = std::ssize(tensors);
  if (count < 2 * kEach) return plans;
  parallel_for(ceil_div(count, kEach), [&](int64_t task) {
    for (int64_t i = task * kEach; i < min((task + 1) * kEach, count); ++i) {
      try {
        plans[i] = table.plan(tensors[i]);
      } catch (const Error&) {
        return;
      }
    }
  });
  return plans;
}

}  // namespace

WeightStore::WeightStore(Device device, const Backend& backend, const FormatChooser& formats,
                         const Build& build, Ranks ranks)
    : device_(device), backend_(backend), ranks_(std::move(ranks)) {
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  Layout measured(formats, backend, ranks_);
  build(measured);
  const size_t free = runtime.memory().free;
  EX_CHECK(measured.weight_bytes() <= free, "not enough memory on {}: the weights need {} and {} is free",
           device.name(), human_bytes(measured.weight_bytes()), human_bytes(free));
  weights_ = Memory(device, measured.weight_bytes());
  kept_ = Memory(device, measured.kept_bytes());
  if (const size_t bytes = measured.host_bytes(); bytes > 0) {
    const size_t room = Runtime::of({}).memory().free;
    EX_CHECK(bytes <= room, "not enough host memory: the model's tables need {} and {} is free",
             human_bytes(bytes), human_bytes(room));
    host_ = runtime.allocate_host(bytes);
  }

  Layout layout(formats, backend, ranks_, weights_.data(), kept_.data(), host_.get());
  build(layout);
  for (const auto& [to, values] : layout.constants())
    runtime.copy(to, values.data(), values.size() * sizeof(float), nullptr);
  runtime.synchronize(nullptr);
  table_ = std::move(layout.table());
  derivations_ = layout.derivations();
  gaps_ = coverage_.emplace(table_).describe_gaps();
}

void WeightStore::begin(bool partial) {
  EX_CHECK(!open_, "a refit is already open: commit or abandon it first");
  ranks_.all_or_none([&] {
    EX_CHECK(weights_.resident() && !parked_,
             "the weights' memory was given back by sleep(): call wake() before a refit");
    const Handle entered = Runtime::of(device_).enter();
    tied_head_ = TiedHead::of(table_, writer_.emplace(device_, backend_), partial);
  });
  open_ = true;
  partial_ = partial;
}

void WeightStore::close() {
  tied_head_.reset();
  writer_.reset();  // waits for its queue, which may still be reading the sender's memory
  open_ = false;
}

std::vector<Write> WeightStore::plan(std::span<const Incoming> tensors) {
  std::vector<Write> writes;
  writes.reserve(tensors.size());
  ranks_.all_or_none([&] {
    std::vector<const Incoming*> skipped;
    auto plans = try_planning(table_, tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Incoming& tensor = tensors[i];
      const std::vector<Write> own = plans[i] ? std::move(*plans[i]) : table_.plan(tensor);
      EX_CHECK(own.empty() || tensor.file || tensor.tensor.data, "tensor {} has no data", tensor.name);
      writes.insert(writes.end(), own.begin(), own.end());
      if (own.empty()) skipped.push_back(&tensor);
    }
    const Runtime& runtime = Runtime::of(device_);
    const Handle entered = runtime.enter();
    // A caller's stream may still be reading the old weights, or writing the new.
    runtime.synchronize_all();
    if (tied_head_) tied_head_->admit(skipped, writes);
  });
  return writes;
}

void WeightStore::write(const std::vector<Write>& writes, const Progress& progress) {
  try {
    for (const Write& piece : writes) coverage_->record(piece);
    ranks_.all_or_none([&] {
      const Handle entered = Runtime::of(device_).enter();
      for (const Write& piece : writes) {
        if (piece.rows > 0) writer_->write(piece, table_.slots()[piece.slot].weights);
      }
      writer_->finish(progress);
    });
  } catch (...) {
    abandon(current_reason());
    throw;
  }
}

void WeightStore::load(std::span<const Incoming> bucket) { write(plan(bucket), {}); }

void WeightStore::commit() {
  try {
    const Handle entered = Runtime::of(device_).enter();
    coverage_->check(partial_);
    ranks_.all_or_none([&] {
      if (tied_head_) tied_head_->finish();
      for (int i = 0; i < std::ssize(table_.slots()); ++i) {
        const Weights& weights = table_.slots()[i].weights;
        if (weights.format == Format::fp8_ue8m0 && coverage_->arrived_quantized(i))
          writer_->run(Resmooth{weights});
      }
      for (const Job& job : derivations_) writer_->run(job);
      writer_->finish();
    });
  } catch (...) {
    abandon(current_reason());
    throw;
  }
  coverage_->commit();
  gaps_ = coverage_->describe_gaps();
  ++version_;
  close();
}

void WeightStore::abandon(const std::string& reason) noexcept {  // NOLINT(bugprone-exception-escape)
  if (!open_) return;
  close();
  if (!coverage_->touched()) return;
  coverage_->doubt();
  cause_ = fmt::format("a refit stopped half-way ({})", reason);
  gaps_ = coverage_->describe_gaps();
}

void WeightStore::replace(std::span<const Incoming> tensors, bool partial, const Progress& progress) {
  begin(partial);
  std::vector<Write> writes;
  try {
    writes = plan(tensors);
    coverage_->rehearse(writes, partial);
    const Handle entered = Runtime::of(device_).enter();
    if (tied_head_) tied_head_->finish();
  } catch (...) {
    close();
    throw;
  }
  write(writes, progress);
  commit();
}

void WeightStore::check(std::span<const Incoming> tensors, bool whole) const {
  ranks_.all_or_none([&] {
    std::vector<Write> writes;
    bool tied_head = false;  // which may stand in for the embedding
    for (const Incoming& tensor : tensors) {
      const std::vector<Write> own = table_.plan(tensor);
      writes.insert(writes.end(), own.begin(), own.end());
      tied_head |= own.empty() && parse_name(tensor.name).module == "lm_head";
    }
    if (whole) coverage_->rehearse(writes, tied_head);
  });
}

void WeightStore::fill_randomly() {
  const Handle entered = Runtime::of(device_).enter();
  begin(false);
  for (int i = 0; i < std::ssize(table_.slots()); ++i) {
    const Slot& slot = table_.slots()[i];
    if (slot.kind == Slot::Kind::optional) continue;
    if (slot.is_held()) writer_->fill_randomly(slot, i);
    coverage_->record({.slot = i, .pieces = slot.pieces()});
  }
  writer_->finish();
  commit();
}

void WeightStore::require_ready() const {
  EX_CHECK(!parked_, "the engine is asleep, with its weights on the host: call wake() first");
  EX_CHECK(!coverage_->touched(), "cannot run while a refit is open: the weights are part old and part new");
  EX_CHECK(gaps_.empty(), "cannot run, because {}; a refit must still write {}", cause_, gaps_);
}

void WeightStore::sleep() {
  EX_CHECK(!open_, "cannot drop the weights while a refit is open");
  weights_.release();
  parking_.clear();
  parked_ = false;
  coverage_->forget();
  cause_ = "sleep() dropped the weights";
  gaps_ = coverage_->describe_gaps();
}

// A CPU's weights are on the host already.
void WeightStore::park() {
  EX_CHECK(!open_, "cannot park the weights while a refit is open");
  const bool present = !parked_ && weights_.resident();
  ranks_.all_or_none([&] {
    if (present && device_.is_gpu()) parking_.store(device_, weights_);
  });
  if (!present) return;
  if (device_.is_gpu()) weights_.release();
  parked_ = true;
}

void WeightStore::wake(const std::function<void()>& meanwhile) {
  if (parked_ && device_.is_gpu()) {
    parking_.restore(device_, backend_, weights_, meanwhile);
  } else {
    weights_.restore();
    meanwhile();
  }
  parked_ = false;
}

std::map<std::string, uint64_t> WeightStore::checksums() const {
  require_ready();
  const Runtime& runtime = Runtime::of(device_);
  const Handle entered = runtime.enter();
  const std::vector<Slot>& slots = table_.slots();
  std::vector<uint64_t> sums(2 * slots.size());  // each slot's matrix, and its bias
  const Memory on_device(device_, sums.size() * sizeof(uint64_t));
  for (size_t i = 0; i < slots.size(); ++i) {
    const Weights& w = slots[i].weights;
    uint64_t* sum = reinterpret_cast<uint64_t*>(on_device.data()) + 2 * i;
    backend_.run(Checksum{w.codes, w.bytes_of_rows(w.rows), 0, sum, w.scattered ? Atom::bytes(w.format) : 0},
                 nullptr);
    backend_.run(Checksum{w.scales, w.scales_of_rows(w.rows) * 4, 1, sum}, nullptr);
    if (w.bias) backend_.run(Checksum{w.bias, int64_t{w.rows} * 4, 0, sum + 1}, nullptr);
  }
  runtime.copy(sums.data(), on_device.data(), sums.size() * sizeof(uint64_t), nullptr);
  runtime.synchronize(nullptr);

  std::map<std::string, uint64_t> by_name;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!slots[i].is_held()) continue;
    by_name[slots[i].tensor_name(kCodes)] += sums[2 * i];
    if (slots[i].weights.bias) by_name[slots[i].tensor_name(kBias)] += sums[2 * i + 1];
  }
  return by_name;
}

}  // namespace expertly
