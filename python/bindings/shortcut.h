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
  bool add(const Brief& event, Experts experts) const {
    nb::object added = text ? text->push(event.token) : nb::str("");
    if (!added) return false;
    if (lists) lists->add(event, experts, added);
    if (inbox)
      inbox->add({std::move(added), index, choice, event.token, event.logprob, event.weight_version});
    return true;
  }
};

}  // namespace expertly::python
