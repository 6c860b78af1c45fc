// A stream's pieces, between the loop's thread and the reader's. The GIL guards it.
#pragma once

#include <array>
#include <functional>
#include <memory_resource>
#include <utility>
#include <variant>

#include "bindings.h"

namespace expertly::python {

template <class T>
void prefetch(const T* address) {
  __builtin_prefetch(static_cast<const void*>(address), 1);
  asm volatile("");  // or GCC finds that the caller has no effect, and drops the call
}

// For a type's slots and methods that skip nanobind's dispatch, and so must not throw.
template <class Make>
PyObject* to_python(const Make& make) noexcept {
  try {
    return make().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    return PyErr_NoMemory();
  }
}

// Each id has one int for good, so that a token takes no memory but its place in a list.
inline std::vector<PyObject*> shared_ints;

inline nb::handle shared_int(int id) {
  if (id >= std::ssize(shared_ints)) shared_ints.resize(id + 1);
  if (!shared_ints[id]) shared_ints[id] = nb::int_(id).release().ptr();
  return shared_ints[id];
}

class Inbox {
 public:
  // A piece that ends nothing and has no optional field. It becomes a Piece only as it is read, so it mostly
  // gets the memory of an earlier one, and the garbage collector never sees many at once.
  struct Token {
    nb::object text;
    int index, choice, id;
    float logprob;
    int64_t weight_version;
  };

  explicit Inbox(int completions) : unfinished_(completions) {}
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;

  void add(Token&& token) { entries_.emplace_back(std::move(token)); }
  void add_piece(const nb::object& piece);

  // The oldest piece, or a null object. `place` is where it goes in a list.
  nb::object take(size_t place = 0);

  // As `take`, but an empty inbox first calls its `wait`, if it has one, with `self`. The result is null if a
  // completion ended meanwhile, since the reader must then see whether a rank has failed.
  nb::object next(nb::handle self);
  void wait_with(std::function<void(nb::handle)> wait) { wait_ = std::move(wait); }

  void prefetch_entries() const {
    prefetch(&entries_);
    prefetch(&room_.front());
    prefetch(&room_.back());
  }

  size_t size() const { return entries_.size() - taken_; }
  int unfinished() const { return unfinished_; }  // the completions whose last piece has yet to be added

 protected:
  static void prefetch_pieces(size_t place, size_t count);  // that a list of `count` will soon use again
  void prefetch_text(size_t ahead) const;

  std::pmr::memory_resource* memory() { return &memory_; }

 private:
  std::function<void(nb::handle)> wait_;
  std::pmr::monotonic_buffer_resource memory_{&room_, sizeof room_};
  std::pmr::vector<std::variant<Token, nb::object>> entries_{
      &memory_};  // unlike a deque, it keeps its memory
  size_t taken_ = 0;
  int unfinished_;
  // A stream of one completion mostly has one entry and one waiter. Here they cost no misses of their own.
  alignas(void*) std::array<std::byte, 56> room_{};
};

}  // namespace expertly::python
