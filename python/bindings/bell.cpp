#include "bell.h"

namespace expertly::python {

std::vector<nb::typed<nb::object, Inbox>> Bell::ring() {
  std::vector<nb::typed<nb::object, Inbox>> finished;
  const size_t before = rung_for_.size();
  std::erase_if(watched_, [&](const nb::object& watched) {
    Inbox& inbox = *nb::inst_ptr<Inbox>(watched);
    if (inbox.publish()) rung_for_.push_back(watched);
    if (inbox.unfinished() == 0) finished.emplace_back(watched);
    return inbox.unfinished() == 0;
  });
  if (rung_for_.size() > before && unanswered_++ == 0) event_.set();
  return finished;
}

void Bell::answer() {
  unanswered_ = 0;
  event_.clear();
  // Waking runs Python code, during which the loop's thread may ring again.
  const std::vector<nb::object> inboxes = std::exchange(rung_for_, {});
  // They are in the cache of the core that rang. A pass of its own lets those misses overlap.
  for (const nb::object& inbox : inboxes) nb::inst_ptr<Inbox>(inbox)->prefetch_oldest();
  for (const int pass : {0, 1}) {
    for (const nb::object& inbox : inboxes) nb::inst_ptr<Inbox>(inbox)->prefetch_waiters(pass);
  }
  for (const nb::object& inbox : inboxes) nb::inst_ptr<Inbox>(inbox)->wake_waiters();
}

void Bell::drop_waiters() {
  for (const nb::object& inbox : std::exchange(rung_for_, {})) nb::inst_ptr<Inbox>(inbox)->drop_waiters();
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
