#include "inbox.h"

#include <structmember.h>

namespace expertly::python {
namespace {

// Fills in the slots of outputs.Piece directly, which takes a tenth of the time of its __init__.
class PieceMaker {
 public:
  explicit PieceMaker(nb::handle type) : type_(reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr())) {
    std::map<std::string, Py_ssize_t> offsets;
    for (const PyMemberDef* slot = type_->tp_members; slot->name; ++slot) offsets[slot->name] = slot->offset;
    for (const char* name : {"index", "token_id", "text", "choice", "logprob", "weight_version"}) {
      given_.push_back(offsets.at(name));
      offsets.erase(name);
    }
    for (const auto& [name, offset] : offsets) absent_.push_back(offset);
  }

  nb::object make(Inbox::Token token) const {
    nb::object values[] = {nb::int_(token.index),  nb::int_(token.id),        std::move(token.text),
                           nb::int_(token.choice), nb::float_(token.logprob), nb::int_(token.weight_version)};
    nb::object piece = nb::steal(type_->tp_alloc(type_, 0));
    if (!piece) throw nb::python_error();
    const auto slot = [&](Py_ssize_t offset) -> PyObject*& {
      return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(piece.ptr()) + offset);
    };
    for (size_t i = 0; i < std::size(values); ++i) slot(given_[i]) = values[i].release().ptr();
    for (const Py_ssize_t offset : absent_) slot(offset) = Py_NewRef(Py_None);
    return piece;
  }

 private:
  PyTypeObject* type_;
  std::vector<Py_ssize_t> given_, absent_;
};

const PieceMaker* piece_maker = nullptr;

// As slots of the type, these skip nanobind's dispatch, and the exception that would end each iteration.
PyObject* next_piece(PyObject* self) noexcept {
  try {
    return nb::inst_ptr<Inbox>(self)->take().release().ptr();
  } catch (const std::exception&) {
    return PyErr_NoMemory();
  }
}

Py_ssize_t count_pieces(PyObject* self) noexcept {
  return static_cast<Py_ssize_t>(nb::inst_ptr<Inbox>(self)->size());
}

}  // namespace

void Inbox::add_piece(const nb::object& piece) {
  const bool last = !piece.attr("finish_reason").is_none();
  entries_.emplace_back(piece);
  ++news_;
  unfinished_ -= last;
}

nb::object Inbox::take() {
  constexpr size_t kAhead = 4;  // a text's reference count is in the cache of the core that added it
  if (entries_.empty()) return {};
  if (const Token* later = entries_.size() > kAhead ? std::get_if<Token>(&entries_[kAhead]) : nullptr)
    __builtin_prefetch(later->text.ptr(), 1);
  auto entry = std::move(entries_.front());
  entries_.pop_front();  // first, since making a piece may collect garbage, and so let another thread in
  if (Token* token = std::get_if<Token>(&entry)) return piece_maker->make(std::move(*token));
  return std::get<nb::object>(std::move(entry));
}

void bind_inbox(nb::module_& module) {
  static const PieceMaker maker(nb::module_::import_("expertly.outputs").attr("Piece"));
  piece_maker = &maker;
  static const PyType_Slot slots[] = {{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                      {Py_tp_iternext, reinterpret_cast<void*>(next_piece)},
                                      {Py_sq_length, reinterpret_cast<void*>(count_pieces)},
                                      {0, nullptr}};
  nb::class_<Inbox>(module, "Inbox", nb::type_slots(slots))
      .def(nb::init<int>(), nb::arg("completions"))
      .def("add", &Inbox::add_piece)
      .def("take_news", &Inbox::take_news)
      .def_prop_ro("unfinished", &Inbox::unfinished);
}

}  // namespace expertly::python
