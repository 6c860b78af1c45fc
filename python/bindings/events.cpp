// Reads a report's events for the dispatcher. Most only add a token and its text, and never reach Python.
#include <nanobind/stl/tuple.h>

#include <array>
#include <span>
#include <unordered_map>
#include <utility>

#include "engine/report.h"
#include "inbox.h"

namespace expertly::python {
namespace {

using Experts = std::span<const uint16_t>;

// Each id has one int for good, so that a token takes no memory but its place in a list.
nb::handle int_of_token(int token) {
  static std::vector<PyObject*> ints;
  if (token >= std::ssize(ints)) ints.resize(token + 1);
  if (!ints[token]) ints[token] = nb::int_(token).release().ptr();
  return ints[token];
}

template <class T>
void prefetch(const T* address) {
  __builtin_prefetch(static_cast<const void*>(address), 1);
  asm volatile("");  // or GCC finds that the caller has no effect, and drops the call
}

// A list's header on the first pass, and on the second the place of its next item.
void prefetch_list(const nb::list& list, int pass) {
  PyObject* header = list.ptr();
  pass == 0 ? prefetch(&reinterpret_cast<PyListObject*>(header)->ob_item)
            : prefetch(PySequence_Fast_ITEMS(header) + PyList_GET_SIZE(header));
}

void append(nb::handle list, nb::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) < 0) throw nb::python_error();
}

void overwrite_from(const nb::bytearray& array, size_t start, std::string_view bytes) {
  if (PyByteArray_Resize(array.ptr(), static_cast<Py_ssize_t>(start + bytes.size())) < 0)
    throw nb::python_error();
  std::ranges::copy(bytes, PyByteArray_AS_STRING(array.ptr()) + start);
}

std::string_view utf8_of(nb::handle spelling) {
  if (PyBytes_Check(spelling.ptr()))
    return {PyBytes_AS_STRING(spelling.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(spelling.ptr()))};
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(spelling.ptr(), &size);
  if (!bytes) throw nb::python_error();
  return {bytes, static_cast<size_t>(size)};
}

// What a TextStream needs for a token once its text has begun, while nothing is held back for a stop string.
struct TextShortcut {
  nb::list spellings;  // Tokenizer._spellings
  nb::bytearray partial;
  std::vector<Py_UCS4> stop_starts;

  // As TextStream.push. A null object, with nothing changed, leaves the token to that.
  nb::object push(int token) const {
    if (token >= PyList_GET_SIZE(spellings.ptr())) return {};
    nb::object text = nb::borrow(PyList_GET_ITEM(spellings.ptr(), token));
    if (text.is_none()) return {};
    const auto waiting = static_cast<size_t>(PyByteArray_GET_SIZE(partial.ptr()));
    const bool whole = waiting == 0 && PyUnicode_CheckExact(text.ptr());
    std::string bytes;
    Py_ssize_t used = 0;
    if (!whole) {
      bytes.append(partial.c_str(), waiting).append(utf8_of(text));
      text = nb::steal(PyUnicode_DecodeUTF8Stateful(bytes.data(), std::ssize(bytes), "replace", &used));
      if (!text) throw nb::python_error();
    }
    for (const Py_UCS4 letter : stop_starts) {
      if (PyUnicode_FindChar(text.ptr(), letter, 0, PyUnicode_GET_LENGTH(text.ptr()), 1) >= 0) return {};
    }
    if (!whole) overwrite_from(partial, 0, std::string_view(bytes).substr(used));
    return text;
  }

  void prefetch_for(int token, int pass) const {
    if (token >= PyList_GET_SIZE(spellings.ptr())) return;
    PyObject** spelling = PySequence_Fast_ITEMS(spellings.ptr()) + token;
    pass == 0 ? prefetch(spelling) : prefetch(*spelling);
    prefetch(&reinterpret_cast<PyVarObject*>(partial.ptr())->ob_size);
  }
};

// The lists of a completion that somebody will read.
struct CompletionLists {
  nb::list token_ids, weight_versions;
  std::optional<nb::list> logprobs, texts;
  std::optional<nb::bytearray> experts;

  void add(const Brief& event, Experts chosen, nb::handle text) const {
    append(token_ids, int_of_token(event.token));
    append(weight_versions, nb::int_(event.weight_version));
    if (logprobs) append(*logprobs, nb::float_(event.logprob));
    if (texts) append(*texts, text);
    if (experts)
      overwrite_from(*experts, experts->size(),
                     {reinterpret_cast<const char*>(chosen.data()), chosen.size_bytes()});
  }

  void prefetch_for(int token, int pass) const {
    prefetch(int_of_token(token).ptr());
    prefetch_list(token_ids, pass);
    prefetch_list(weight_versions, pass);
    if (logprobs) prefetch_list(*logprobs, pass);
    if (texts) prefetch_list(*texts, pass);
  }
};

// What a Request needs for a token that is neither its first nor its last.
struct Shortcut {
  int index, choice;
  std::optional<TextShortcut> text;
  std::shared_ptr<Inbox> inbox;
  std::optional<CompletionLists> lists;

  // As Request.add. False, with nothing changed, leaves the event to that.
  bool add(const Brief& event, Experts experts) const {
    nb::object added = text ? text->push(event.token) : nb::str("");
    if (!added) return false;
    if (lists) lists->add(event, experts, added);
    if (inbox)
      inbox->add({std::move(added), index, choice, event.token, event.logprob, event.weight_version});
    return true;
  }
};

nb::list list_of_ids(const std::vector<int>& tokens) {
  auto list = nb::steal<nb::list>(PyList_New(std::ssize(tokens)));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t place = 0; const int token : tokens)
    PyList_SET_ITEM(list.ptr(), place++, int_of_token(token).inc_ref().ptr());
  return list;
}

class EventReader {
 public:
  using HeldRun = std::tuple<nb::list, nb::bytes, std::vector<int64_t>, nb::bytes>;

  // The request's tokens take this way until one cannot.
  void open_shortcut(int64_t request, const Shortcut& shortcut) { open_.insert_or_assign(request, shortcut); }
  void close_shortcut(int64_t request) { open_.erase(request); }

  void begin(Report& report) {
    report_ = std::exchange(report, {.stats = report.stats});
    next_brief_ = next_event_ = next_run_ = 0;
  }

  // The next event that has no shortcut, with the run of tokens that was held back before it.
  std::optional<std::pair<Generated, std::optional<HeldRun>>> next() {
    while (next_brief_ < report_.briefs.size()) {
      if (next_brief_ % kWindow == 0) prefetch_window();
      const Brief brief = report_.briefs[next_brief_++];
      if (brief.token != Brief::kInFull) {
        if (!try_shortcut(brief, {})) return {{brief.expanded(), std::nullopt}};
        continue;
      }
      const size_t place = next_event_++;
      Generated& event = report_.events[place];
      if (event.finish != Finish::running ||
          !try_shortcut({event.request, event.weight_version, event.token, event.logprob}, event.experts))
        return {{std::move(event), run_before(place)}};
    }
    return {};
  }

 private:
  static constexpr size_t kWindow = 64;

  // A step leaves this process's caches cold, and a token touches a dozen scattered lines. Passes over many
  // tokens let those misses overlap.
  void prefetch_window() const {
    std::array<std::pair<const Shortcut*, int>, kWindow> ahead;
    size_t count = 0;
    const auto rest = std::span(report_.briefs).subspan(next_brief_);
    for (const Brief& brief : rest.first(std::min(kWindow, rest.size()))) {
      const auto found = open_.find(brief.request);
      if (found == open_.end()) continue;
      ahead[count++] = {&found->second, std::max(brief.token, 0)};
      prefetch(&found->second.inbox);
      prefetch(&found->second + 1);
    }
    for (const int pass : {0, 1}) {
      for (const auto& [shortcut, token] : std::span(ahead).first(count)) {
        if (shortcut->text) shortcut->text->prefetch_for(token, pass);
        if (shortcut->lists) shortcut->lists->prefetch_for(token, pass);
      }
    }
  }

  bool try_shortcut(const Brief& event, Experts experts) {
    const auto found = open_.find(event.request);
    if (found == open_.end()) return false;
    if (found->second.add(event, experts)) return true;
    open_.erase(found);
    return false;
  }

  std::optional<HeldRun> run_before(size_t event) {
    if (next_run_ == report_.runs.size() || report_.runs[next_run_].first != event) return {};
    Run run = std::move(report_.runs[next_run_++].second);
    return {{list_of_ids(run.tokens), bytes_of(run.logprobs), std::move(run.weight_versions),
             bytes_of(run.experts)}};
  }

  std::unordered_map<int64_t, Shortcut> open_;
  Report report_;
  size_t next_brief_ = 0, next_event_ = 0, next_run_ = 0;
};

}  // namespace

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
