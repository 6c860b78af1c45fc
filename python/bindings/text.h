// Strings between Python and C++. nanobind's own casters raise TypeError for a lone surrogate, and
// UnicodeDecodeError for bytes that are not UTF-8. These escape both, so that errors can name the string.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

namespace nanobind::detail {

template <class Text>
struct escaping_caster {
  NB_TYPE_CASTER(Text, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (!PyUnicode_Check(source.ptr())) return false;
    encoded = steal(PyUnicode_AsEncodedString(source.ptr(), "utf-8", "backslashreplace"));
    if (!encoded.is_valid()) {
      PyErr_Clear();
      return false;
    }
    value = Text(PyBytes_AsString(encoded.ptr()), PyBytes_Size(encoded.ptr()));
    return true;
  }

  static handle from_cpp(std::string_view text, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  }

  object encoded;  // what a view points into
};

template <>
struct type_caster<std::string> : escaping_caster<std::string> {};
template <>
struct type_caster<std::string_view> : escaping_caster<std::string_view> {};

}  // namespace nanobind::detail
