#include "bell.h"

namespace expertly::python {
namespace {

// A task may run its event loop from inside, as with nest_asyncio. The loop then calls the bell's handle
// again, which fails if the handle's context is still entered.
class OutsideContext {
 public:
  OutsideContext() : context_(nb::borrow(PyThreadState_Get()->context)) {
    if (!context_ || PyContext_Exit(context_.ptr()) == 0) return;
    PyErr_Clear();  // it is the thread's own, which nobody entered
    context_.reset();
  }
  OutsideContext(const OutsideContext&) = delete;
  OutsideContext& operator=(const OutsideContext&) = delete;
  ~OutsideContext() {
    if (context_ && PyContext_Enter(context_.ptr()) < 0) PyErr_Clear();
  }

 private:
  nb::object context_;
};

}  // namespace

std::vector<nb::typed<nb::object, AsyncInbox>> Bell::ring() {
  std::vector<nb::typed<nb::object, AsyncInbox>> finished;
  const size_t before = rung_for_.size();
  std::erase_if(watched_, [&](const nb::object& watched) {
    AsyncInbox& inbox = inbox_of(watched);
    if (inbox.publish()) rung_for_.push_back(watched);
    if (inbox.unfinished() == 0) finished.emplace_back(watched);
    return inbox.unfinished() == 0;
  });
  unanswered_ += rung_for_.size() > before;
  if (before == 0 && !rung_for_.empty()) event_.set();
  return finished;
}

void Bell::answer(nb::handle finished) {
  const OutsideContext outside;
  unanswered_ = 0;
  try {
    // While a task runs, the loop's thread may ring again, and the task may cause another call of this.
    for (size_t left = rung_for_.size() - next_; left > 0 && next_ < rung_for_.size();) {
      if (inbox_of(rung_for_[next_]).run_waiter(finished)) continue;
      --left;
      prefetch_after(++next_);
    }
  } catch (const nb::python_error&) {
    // A task's SystemExit or KeyboardInterrupt leaves the event loop, which may be run again without the
    // bell.
    for (const nb::object& inbox : take_rung()) inbox_of(inbox).schedule_waiters(inbox);
    throw;
  }
  rung_for_.erase(rung_for_.begin(), rung_for_.begin() + std::exchange(next_, 0));
  if (rung_for_.empty()) event_.clear();
}

void Bell::drop_waiters() {
  for (const nb::object& inbox : take_rung()) inbox_of(inbox).drop_waiters();
}

// A step leaves the tasks out of the cache. This way their misses hide behind those that run.
void Bell::prefetch_after(size_t place) const {
  if (place + 2 < rung_for_.size()) inbox_of(rung_for_[place + 2]).prefetch_self();
  if (place + 1 < rung_for_.size()) inbox_of(rung_for_[place + 1]).prefetch_waiter();
}

std::vector<nb::object> Bell::take_rung() {
  next_ = 0;
  event_.clear();
  return std::exchange(rung_for_, {});
}

void bind_bell(nb::module_& module) {
  nb::class_<Bell>(module, "Bell")
      .def(nb::init<>())
      .def("watch", &Bell::watch)
      .def("ring", &Bell::ring)
      .def("answer", &Bell::answer)
      .def("drop_waiters", &Bell::drop_waiters)
      .def("fileno", &Bell::fileno);
}

}  // namespace expertly::python
