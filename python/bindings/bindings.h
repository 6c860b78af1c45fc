// expertly._core mirrors the C++ interface. The Python package adds text, arrays and the loop.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "expertly/llm.h"
#include "text.h"

namespace expertly::python {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_tensors(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_reports(nb::module_& module);
void bind_inbox(nb::module_& module);
void bind_async_inbox(nb::module_& module);
void bind_events(nb::module_& module);
void bind_bell(nb::module_& module);
void bind_line(nb::module_& module);
void bind_export(nb::module_& module);
void bind_ipc(nb::module_& module);
void bind_attention(nb::module_& module);

// A repr for a struct that users see.
inline nb::str list_properties(nb::handle self) {
  nb::list items;
  for (const nb::handle name : self.type().attr("__dict__")) {
    if (PyObject_TypeCheck(nb::getattr(self.type(), name).ptr(), &PyProperty_Type))
      items.append(nb::str("{}={!r}").format(name, nb::getattr(self, name)));
  }
  return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(items));
}

// For NumPy to view, or for another process. Bytes cost less than an array to make for every token.
template <class Values>
nb::bytes bytes_of(const Values& values) {
  return nb::bytes(values.data(), values.size() * sizeof(typename Values::value_type));
}

// A NumPy array that owns `values`.
template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  auto* owned = new std::vector<T>(std::move(values));
  return {owned->data(), shape,
          nb::capsule(owned, [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); })};
}

}  // namespace expertly::python
