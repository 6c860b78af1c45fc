#include "async_inbox.h"

#include <span>

namespace expertly::python {
namespace {

constexpr unsigned kWaitsForTrail = 8;  // a task mostly waits where it did before, and in the same memory

// The slots and methods below run for each token, so they skip nanobind's dispatch.

// A step of `await`, which has no state of its own: it yields the inbox to the task until the wait is over.
PyObject* yield_until_done(PyObject* self) noexcept {
  AsyncInbox& inbox = inbox_of(self);
  if (inbox.done()) return nullptr;
  inbox.blocking = true;
  return Py_NewRef(self);
}

// The same for Python 3.10 and 3.11, which then need not look for a StopIteration.
PySendResult send(PyObject* self, PyObject*, PyObject** result) noexcept {
  *result = yield_until_done(self);
  if (*result) return PYGEN_NEXT;
  *result = Py_NewRef(Py_None);
  return PYGEN_RETURN;
}

template <size_t kMost>
PyObject* take_up_to(PyObject* self, PyObject*) noexcept {
  return to_python([&] { return inbox_of(self).take_published(kMost); });
}

PyObject* get_blocking(PyObject* self, void*) noexcept { return PyBool_FromLong(inbox_of(self).blocking); }

int set_blocking(PyObject* self, PyObject* value, void*) noexcept {
  inbox_of(self).blocking = value == Py_True;
  return 0;
}

PyObject* get_loop(PyObject* self, PyObject*) noexcept {
  return to_python([&] { return inbox_of(self).loop(); });
}

PyObject* no_result(PyObject*, PyObject*) noexcept { Py_RETURN_NONE; }

bool is_context_keyword(PyObject* name) {
  static PyObject* const interned = PyUnicode_InternFromString("context");
  return name == interned || PyUnicode_CompareWithASCIIString(name, "context") == 0;
}

PyObject* add_done_callback(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* names) noexcept {
  const Py_ssize_t keywords = names ? PyTuple_GET_SIZE(names) : 0;
  PyObject* context = count == 1 && keywords == 1 ? arguments[1] : Py_None;
  if (count != 1 || keywords > 1 || (keywords == 1 && !is_context_keyword(PyTuple_GET_ITEM(names, 0))) ||
      (context != Py_None && !PyContext_CheckExact(context)))
    return PyErr_Format(PyExc_TypeError, "add_done_callback takes a callback, and perhaps context=");
  return to_python([&] {
    nb::object own = context == Py_None ? nb::steal(PyContext_CopyCurrent()) : nb::borrow(context);
    if (!own) throw nb::python_error();
    inbox_of(self).add_waiter(self, arguments[0], own);
    return nb::none();
  });
}

// From the garbage collector's header to the end of a task, or of a coroutine with a small frame.
void prefetch_object(const void* object) {
  for (int offset = -32; offset <= 160; offset += 64) prefetch(static_cast<const char*>(object) + offset);
}

// Collects what a callback will touch: its task, the task's coroutines, and their locals of Python's classes.
struct Trail {
  std::span<const void*> room;

  void add(const void* object) {
    if (room.empty()) return;
    room.front() = object;
    room = room.subspan(1);
  }

  void follow(PyObject* object, visitproc visit) {
    if (!room.empty() && PyObject_IS_GC(object)) Py_TYPE(object)->tp_traverse(object, visit, this);
  }

  static int from_frame(PyObject* object, void* trail) {
    if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) && PyType_IS_GC(Py_TYPE(object)))
      static_cast<Trail*>(trail)->add(object);
    return from_task(object, trail);
  }

  static int from_task(PyObject* object, void* trail) {
    if (!PyCoro_CheckExact(object)) return 0;
    static_cast<Trail*>(trail)->add(object);
    static_cast<Trail*>(trail)->follow(object, from_frame);
    return 0;
  }

  static int from_callback(PyObject* object, void* trail) {
    static_cast<Trail*>(trail)->add(object);
    static_cast<Trail*>(trail)->follow(object, from_task);
    return 0;
  }
};

}  // namespace

nb::list AsyncInbox::take_published(size_t most) {
  const size_t count = std::min(most, published_);
  auto pieces = nb::steal<nb::list>(PyList_New(static_cast<Py_ssize_t>(count)));
  if (!pieces.is_valid()) throw nb::python_error();
  // Making a piece may let in the thread that publishes, or a finaliser that reads.
  size_t place = 0;
  for (; place < count && published_ > 0; ++place) {
    prefetch_pieces(place, count);
    --published_;
    PyList_SET_ITEM(pieces.ptr(), place, take(place).release().ptr());
  }
  Py_SET_SIZE(pieces.ptr(), static_cast<Py_ssize_t>(place));
  return pieces;
}

void AsyncInbox::add_waiter(nb::handle self, nb::handle callback, nb::handle context) {
  waiters_.push_back({nb::borrow(callback), nb::borrow(context)});
  if (done()) return schedule_waiters(self);
  if (waits_++ % kWaitsForTrail > 0) return;
  trail_ = {};
  Trail{trail_}.follow(callback.ptr(), Trail::from_callback);
}

AsyncInbox::Waiter AsyncInbox::pop_waiter() {
  Waiter oldest = std::move(waiters_.front());
  waiters_.erase(waiters_.begin());
  return oldest;
}

bool AsyncInbox::run_waiter(nb::handle finished) {
  if (waiters_.empty() || !done()) return false;
  const auto [callback, context] = pop_waiter();
  if (PyContext_Enter(context.ptr()) < 0) throw nb::python_error();
  const nb::object result = nb::steal(PyObject_CallOneArg(callback.ptr(), finished.ptr()));
  if (PyContext_Exit(context.ptr()) < 0 || !result) throw nb::python_error();
  return true;
}

void AsyncInbox::drop_waiters() {
  while (!waiters_.empty()) pop_waiter();  // one at a time, since a task's finaliser may cancel another
}

void AsyncInbox::schedule_waiters(nb::handle self) {
  while (!waiters_.empty()) {
    const auto [callback, context] = pop_waiter();
    loop().attr("call_soon")(callback, self, nb::arg("context") = context);
  }
}

void AsyncInbox::prefetch_self() const {
  prefetch_entries();
  prefetch(&loop_);
  prefetch(&trail_.back());
}

void AsyncInbox::prefetch_waiter() const {
  if (waiters_.empty()) return;
  const auto& [callback, context] = waiters_.front();
  prefetch_text(0);
  prefetch(context.ptr());
  prefetch_object(callback.ptr());
  for (const void* object : trail_) {
    if (object) prefetch_object(object);
  }
}

void bind_async_inbox(nb::module_& module) {
  static PyGetSetDef attributes[] = {{"_asyncio_future_blocking", get_blocking, set_blocking}, {}};
  static PyMethodDef methods[] = {
      {"take_one", take_up_to<1>, METH_NOARGS},
      {"take_all", take_up_to<SIZE_MAX>, METH_NOARGS},
      {"get_loop", get_loop, METH_NOARGS},
      {"result", no_result, METH_NOARGS},
      {"add_done_callback", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(add_done_callback)),
       METH_FASTCALL | METH_KEYWORDS},
      {}};
  static const PyType_Slot slots[] = {{Py_am_await, reinterpret_cast<void*>(PyObject_SelfIter)},
                                      {Py_tp_iternext, reinterpret_cast<void*>(yield_until_done)},
                                      {Py_am_send, reinterpret_cast<void*>(send)},
                                      {Py_tp_getset, attributes},
                                      {Py_tp_methods, methods},
                                      {0, nullptr}};
  nb::class_<AsyncInbox, Inbox>(module, "AsyncInbox", nb::type_slots(slots))
      .def(nb::init<int, nb::handle>(), nb::arg("completions"), nb::arg("loop"))
      .def("done", &AsyncInbox::done)
      // A task whose future refuses to be cancelled raises CancelledError itself, as soon as it wakes.
      .def(
          "cancel",
          [](nb::pointer_and_handle<AsyncInbox> self, nb::handle) {
            self.p->schedule_waiters(self.h);
            return false;
          },
          nb::arg("msg") = nb::none());
}

}  // namespace expertly::python
