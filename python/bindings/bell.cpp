#include "bell.h"

namespace expertly::python {

std::vector<nb::typed<nb::object, Inbox>> Bell::ring() {
  std::vector<nb::typed<nb::object, Inbox>> finished;
  const size_t before = rung_for_.size();
  std::erase_if(watched_, [&](const nb::object& watched) {
    Inbox& inbox = *nb::inst_ptr<Inbox>(watched);
    if (inbox.publish()) rung_for_.append(watched);
    if (inbox.unfinished() == 0) finished.emplace_back(watched);
    return inbox.unfinished() == 0;
  });
  if (rung_for_.size() > before && unanswered_++ == 0) event_.set();
  return finished;
}

nb::list Bell::answer() {
  nb::list fresh;  // first, since making it may collect garbage, and so let the loop's thread ring
  unanswered_ = 0;
  event_.clear();
  return std::exchange(rung_for_, std::move(fresh));
}

void bind_bell(nb::module_& module) {
  nb::class_<Bell>(module, "Bell")
      .def(nb::init<>())
      .def("watch", &Bell::watch)
      .def("ring", &Bell::ring)
      .def("answer", &Bell::answer)
      .def("fileno", &Bell::fileno);
}

}  // namespace expertly::python
