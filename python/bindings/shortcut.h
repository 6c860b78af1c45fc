// The way of a token that only adds itself and its text, to a completion or an inbox. It runs no Python code.
#pragma once

#include <span>

#include "engine/report.h"
#include "inbox.h"

namespace expertly::python {

using Experts = std::span<const uint16_t>;

// A list's header on the first pass, and on the second the place of its next item.
inline void prefetch_list(const nb::list& list, int pass) {
  PyObject* header = list.ptr();
  pass == 0 ? prefetch(&reinterpret_cast<PyListObject*>(header)->ob_item)
            : prefetch(PySequence_Fast_ITEMS(header) + PyList_GET_SIZE(header));
}

inline void append(nb::handle list, nb::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) < 0) throw nb::python_error();
}

inline void overwrite_from(const nb::bytearray& array, size_t start, std::string_view bytes) {
  if (PyByteArray_Resize(array.ptr(), static_cast<Py_ssize_t>(start + bytes.size())) < 0)
    throw nb::python_error();
  std::ranges::copy(bytes, PyByteArray_AS_STRING(array.ptr()) + start);
}

inline std::string_view utf8_of(nb::handle spelling) {
  if (PyBytes_Check(spelling.ptr()))
    return {PyBytes_AS_STRING(spelling.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(spelling.ptr()))};
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(spelling.ptr(), &size);
  if (!bytes) throw nb::python_error();
  return {bytes, static_cast<size_t>(size)};
}

// What a TextStream needs for a token once its text has begun, while nothing is held back for a stop string.
class TextShortcut {
 public:
  TextShortcut(nb::list spellings, nb::bytearray partial, std::vector<Py_UCS4> stop_starts)
      : spellings_(std::move(spellings)),
        stop_starts_(std::move(stop_starts)),
        partial_(std::move(partial)) {}

  // In between, the start of a character is here and not in the TextStream, which saves each token a miss.
  void open() { waiting_.assign(partial_.c_str(), partial_.size()); }
  void close() const { overwrite_from(partial_, 0, waiting_); }

  // As TextStream.push. A null object, with nothing changed, leaves the token to that.
  nb::object push(int token) {
    if (token >= PyList_GET_SIZE(spellings_.ptr())) return {};
    const nb::handle spelling = PyList_GET_ITEM(spellings_.ptr(), token);
    if (!waiting_.empty() || !PyUnicode_CheckExact(spelling.ptr())) return decode(spelling);
    return may_start_stop(spelling) ? nb::object() : nb::borrow(spelling);
  }

  void prefetch_for(int token, int pass) const {
    if (token >= PyList_GET_SIZE(spellings_.ptr())) return;
    PyObject** spelling = PySequence_Fast_ITEMS(spellings_.ptr()) + token;
    pass == 0 ? prefetch(spelling) : prefetch(*spelling);
  }

 private:
  bool may_start_stop(nb::handle text) const {
    for (const Py_UCS4 letter : stop_starts_) {
      if (PyUnicode_FindChar(text.ptr(), letter, 0, PyUnicode_GET_LENGTH(text.ptr()), 1) >= 0) return true;
    }
    return false;
  }

  nb::object decode(nb::handle spelling) {
    if (spelling.is_none()) return {};
    const size_t before = waiting_.size();
    waiting_ += utf8_of(spelling);
    Py_ssize_t used = 0;
    nb::object text =
        nb::steal(PyUnicode_DecodeUTF8Stateful(waiting_.data(), std::ssize(waiting_), "replace", &used));
    if (!text) throw nb::python_error();
    if (may_start_stop(text)) {
      waiting_.resize(before);
      return {};
    }
    waiting_.erase(0, used);
    return text;
  }

  nb::list spellings_;  // Tokenizer._spellings
  std::vector<Py_UCS4> stop_starts_;
  std::string waiting_;
  nb::bytearray partial_;  // TextStream._partial
};

// The lists of a completion that somebody will read.
struct CompletionLists {
  nb::list token_ids, weight_versions;
  std::optional<nb::list> logprobs, texts;
  std::optional<nb::bytearray> experts;

  void add(const Brief& event, Experts chosen, nb::handle text) const {
    append(token_ids, shared_int(event.token));
    append(weight_versions, nb::int_(event.weight_version));
    if (logprobs) append(*logprobs, nb::float_(event.logprob));
    if (texts) append(*texts, text);
    if (experts)
      overwrite_from(*experts, experts->size(),
                     {reinterpret_cast<const char*>(chosen.data()), chosen.size_bytes()});
  }

  void prefetch_for(int token, int pass) const {
    if (token < std::ssize(shared_ints))
      pass == 0 ? prefetch(&shared_ints[token]) : prefetch(shared_ints[token]);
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
  bool add(const Brief& event, Experts experts) {
    nb::object added = text ? text->push(event.token) : nb::str("");
    if (!added) return false;
    if (lists) lists->add(event, experts, added);
    if (inbox)
      inbox->add({std::move(added), index, choice, event.token, event.logprob, event.weight_version});
    return true;
  }
};

}  // namespace expertly::python
