#include "events.h"

#include <nanobind/stl/tuple.h>

#include <array>
#include <utility>

namespace expertly::python {
namespace {

constexpr size_t kWindow = 64;

nb::list list_of_ids(const std::vector<int>& tokens) {
  auto list = nb::steal<nb::list>(PyList_New(std::ssize(tokens)));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t place = 0; const int token : tokens)
    PyList_SET_ITEM(list.ptr(), place++, shared_int(token).inc_ref().ptr());
  return list;
}

}  // namespace

void EventReader::open_shortcut(int64_t request, const Shortcut& shortcut) {
  close_shortcut(request);
  Shortcut& opened = open_.emplace(request, shortcut).first->second;
  if (opened.text) opened.text->open();
}

void EventReader::close_shortcut(int64_t request) {
  const auto closed = open_.extract(request);
  if (!closed) return;
  last_found_.clear();
  if (const auto& text = closed.mapped().text) text->close();
}

void EventReader::begin(Report& report) {
  report_ = std::exchange(report, {.stats = report.stats});
  next_ = {};
  next_run_ = 0;
}

std::optional<std::pair<Generated, std::optional<EventReader::HeldRun>>> EventReader::next() {
  follow_shortcuts(report_, next_);
  if (next_.brief == report_.briefs.size()) return {};
  const Brief brief = report_.briefs[next_.brief++];
  close_shortcut(brief.request);
  if (brief.token != Brief::kInFull) return {{brief.expanded(), std::nullopt}};
  const size_t event = next_.event++;
  return {{std::move(report_.events[event]), run_before(event)}};
}

void EventReader::take_shortcuts(Report& report) {
  Cursor taken;
  follow_shortcuts(report, taken);
  report.briefs.erase(report.briefs.begin(), report.briefs.begin() + taken.brief);
  report.events.erase(report.events.begin(), report.events.begin() + taken.event);
  for (auto& [event, run] : report.runs) event -= taken.event;  // a request with runs has no shortcut
}

void EventReader::follow_shortcuts(const Report& report, Cursor& cursor) {
  for (; cursor.brief < report.briefs.size(); ++cursor.brief) {
    if (cursor.brief % kWindow == 0) prefetch_window(report.briefs, cursor.brief);
    if (const Brief& brief = report.briefs[cursor.brief]; brief.token != Brief::kInFull) {
      if (!try_shortcut(cursor.brief, brief, {})) return;
      continue;
    }
    const Generated& event = report.events[cursor.event];
    if (event.finish != Finish::running ||
        !try_shortcut(cursor.brief, {event.request, event.weight_version, event.token, event.logprob},
                      event.experts))
      return;
    ++cursor.event;
  }
}

// A step mostly has the requests of the last in the same order, which saves the hash table's chain of misses.
Shortcut* EventReader::find(size_t place, int64_t request) {
  if (place >= last_found_.size()) last_found_.resize(place + 1);
  auto& [last_request, shortcut] = last_found_[place];
  if (shortcut && last_request == request) return shortcut;
  const auto found = open_.find(request);
  last_request = request;
  return shortcut = found == open_.end() ? nullptr : &found->second;
}

// A step leaves this process's caches cold, and a token touches a dozen scattered lines. Passes over many
// tokens let those misses overlap.
void EventReader::prefetch_window(std::span<const Brief> briefs, size_t first) {
  std::array<std::pair<const Shortcut*, int>, kWindow> ahead;
  size_t count = 0;
  for (size_t place = first; place < std::min(first + kWindow, briefs.size()); ++place) {
    const Shortcut* shortcut = find(place, briefs[place].request);
    if (!shortcut) continue;
    ahead[count++] = {shortcut, std::max(briefs[place].token, 0)};
    prefetch(shortcut);
    prefetch(&shortcut->inbox);
    prefetch(shortcut + 1);
  }
  for (const int pass : {0, 1}) {
    for (const auto& [shortcut, token] : std::span(ahead).first(count)) {
      if (shortcut->text) shortcut->text->prefetch_for(token, pass);
      if (shortcut->inbox && pass == 0) shortcut->inbox->prefetch_entries();
      if (shortcut->lists) shortcut->lists->prefetch_for(token, pass);
    }
  }
}

bool EventReader::try_shortcut(size_t place, const Brief& event, Experts experts) {
  Shortcut* shortcut = find(place, event.request);
  if (!shortcut) return false;
  if (shortcut->add(event, experts)) return true;
  close_shortcut(event.request);
  return false;
}

std::optional<EventReader::HeldRun> EventReader::run_before(size_t event) {
  if (next_run_ == report_.runs.size() || report_.runs[next_run_].first != event) return {};
  Run run = std::move(report_.runs[next_run_++].second);
  return {{list_of_ids(run.tokens), bytes_of(run.logprobs), std::move(run.weight_versions),
           bytes_of(run.experts)}};
}

void bind_events(nb::module_& module) {
  using List = std::optional<nb::list>;
  nb::class_<TextShortcut>(module, "TextShortcut")
      .def(nb::init<nb::list, nb::bytearray, std::vector<Py_UCS4>>(), nb::arg("spellings"),
           nb::arg("partial"), nb::arg("stop_starts"));
  nb::class_<CompletionLists>(module, "CompletionLists")
      .def(nb::init<nb::list, nb::list, List, List, std::optional<nb::bytearray>>(), nb::arg("token_ids"),
           nb::arg("weight_versions"), nb::arg("logprobs").none(), nb::arg("texts").none(),
           nb::arg("experts").none());
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<int, int, std::optional<TextShortcut>, std::shared_ptr<Inbox>,
                    std::optional<CompletionLists>>(),
           nb::arg("index"), nb::arg("choice"), nb::arg("text").none(), nb::arg("inbox").none(),
           nb::arg("lists").none());
  nb::class_<EventReader>(module, "EventReader")
      .def(nb::init<>())
      .def("open_shortcut", &EventReader::open_shortcut)
      .def("close_shortcut", &EventReader::close_shortcut)
      .def("begin", &EventReader::begin)
      .def("next", &EventReader::next);
}

}  // namespace expertly::python
