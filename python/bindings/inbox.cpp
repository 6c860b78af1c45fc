#include "inbox.h"

#include <structmember.h>

#include <array>

namespace expertly::python {
namespace {

constexpr size_t kAhead = 8;  // pieces, between a prefetch and its use

// Fills in the slots of outputs.Piece directly, since its __init__ is Python code.
class PieceMaker {
 public:
  explicit PieceMaker(nb::handle type) : type_(reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr())) {
    std::map<std::string, Py_ssize_t> offsets;
    for (const PyMemberDef* slot = type_->tp_members; slot->name; ++slot) offsets[slot->name] = slot->offset;
    const auto take = [&](const char* name) { return offsets.extract(name).mapped(); };
    given_ = {take("index"),  take("token_id"), take("text"),
              take("choice"), take("logprob"),  take("weight_version")};
    for (const auto& [name, offset] : offsets) absent_.push_back(offset);
  }

  nb::object make(const Inbox::Token& token, size_t place) {
    nb::object piece = unused_piece(place);
    const auto fill = [&](Py_ssize_t offset, nb::handle value) {
      PyObject*& slot = slot_of(piece.ptr(), offset);
      if (slot != value.ptr())
        Py_XSETREF(slot, value.inc_ref().ptr());  // one that is used again mostly has it
    };
    fill(given_.index, shared_int(token.index));
    fill(given_.token_id, nb::int_(token.id));
    fill(given_.text, token.text);
    fill(given_.choice, shared_int(token.choice));
    fill(given_.logprob, nb::float_(token.logprob));
    fill(given_.weight_version, nb::int_(token.weight_version));
    for (const Py_ssize_t offset : absent_) fill(offset, Py_None);
    return piece;
  }

  // A step leaves the kept pieces out of the cache: first come their slots, and then their old values.
  void prefetch_after(size_t place) const {
    if (place + kAhead >= kMostKept) return;
    if (PyObject* later = kept_[turn_][place + kAhead]) {
      prefetch(later);
      prefetch(&slot_of(later, given_.weight_version));
    }
    if (PyObject* sooner = kept_[turn_][place + kAhead / 2]) {
      for (const Py_ssize_t offset : {given_.token_id, given_.text, given_.logprob})
        prefetch(slot_of(sooner, offset));
    }
  }

 private:
  static constexpr size_t kMostKept = 1024;  // a GPU's default max_sequences

  static PyObject*& slot_of(PyObject* piece, Py_ssize_t offset) {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(piece) + offset);
  }

  // As zip() does with its tuple, this takes one back if its reader has let it go. A loop still holds the
  // last piece or list, so it tries the one before.
  nb::object unused_piece(size_t place) {
    if (place == 0) turn_ ^= 1;
    PyObject*& kept = kept_[turn_][std::min(place, kMostKept - 1)];
    if (kept && Py_REFCNT(kept) == 1 && Py_IS_TYPE(kept, type_)) return nb::borrow(kept);
    nb::object piece = nb::steal(type_->tp_alloc(type_, 0));
    if (!piece) throw nb::python_error();
    Py_XSETREF(kept, piece.inc_ref().ptr());
    return piece;
  }

  std::array<std::array<PyObject*, kMostKept>, 2> kept_{};  // the last two lists' pieces, by place
  size_t turn_ = 0;
  PyTypeObject* type_;
  struct {
    Py_ssize_t index, token_id, text, choice, logprob, weight_version;
  } given_{};
  std::vector<Py_ssize_t> absent_;
};

PieceMaker* piece_maker = nullptr;

// As slots of the type, these skip nanobind's dispatch, and the exception that would end each iteration.
PyObject* next_piece(PyObject* self) noexcept {
  return to_python([&] { return nb::inst_ptr<Inbox>(self)->next(self); });
}

Py_ssize_t count_pieces(PyObject* self) noexcept {
  return static_cast<Py_ssize_t>(nb::inst_ptr<Inbox>(self)->size());
}

}  // namespace

void Inbox::add_piece(const nb::object& piece) {
  const bool last = !piece.attr("finish_reason").is_none();
  entries_.emplace_back(piece);
  unfinished_ -= last;
}

// Its reference count is in the cache of the core that added it.
void Inbox::prefetch_text(size_t ahead) const {
  if (const Token* token = size() > ahead ? std::get_if<Token>(&entries_[taken_ + ahead]) : nullptr)
    prefetch(token->text.ptr());
}

nb::object Inbox::take(size_t place) {
  if (size() == 0) return {};
  prefetch_text(kAhead);
  // This comes first, since making a piece may collect garbage, and so let another thread in.
  auto entry = std::move(entries_[taken_++]);
  if (size() <= taken_ / 8) entries_.erase(entries_.begin(), entries_.begin() + std::exchange(taken_, 0));
  if (Token* token = std::get_if<Token>(&entry)) return piece_maker->make(*token, place);
  return std::get<nb::object>(std::move(entry));
}

nb::object Inbox::next(nb::handle self) {
  if (const int before = unfinished_; size() == 0 && before > 0 && wait_) {
    wait_(self);
    if (unfinished_ != before) return {};
  }
  return take();
}

void Inbox::prefetch_pieces(size_t place, size_t count) {
  if (place + kAhead < count) piece_maker->prefetch_after(place);
}

void bind_inbox(nb::module_& module) {
  static PieceMaker maker(nb::module_::import_("expertly.outputs").attr("Piece"));
  piece_maker = &maker;
  static const PyType_Slot slots[] = {{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                      {Py_tp_iternext, reinterpret_cast<void*>(next_piece)},
                                      {Py_sq_length, reinterpret_cast<void*>(count_pieces)},
                                      {0, nullptr}};
  nb::class_<Inbox>(module, "Inbox", nb::type_slots(slots))
      .def(nb::init<int>(), nb::arg("completions"))
      .def("add", &Inbox::add_piece)
      .def_prop_ro("unfinished", &Inbox::unfinished);
}

}  // namespace expertly::python
