#include <cstring>

#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace expertly::python;
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto raise = [](const char* kind, const char* message) {
      // Names from a damaged file need not be UTF-8.
      const auto text = nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "replace"));
      PyErr_SetObject(nb::module_::import_("expertly.errors").attr(kind).ptr(), text.ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const expertly::DeviceError& error) {
      raise("DeviceError", error.what());
    } catch (const expertly::Error& error) {
      raise("Error", error.what());
    } catch (const std::bad_alloc&) {
      raise("Error", "out of host memory");
    }
  });
  bind_tensors(module);
  bind_ranks(module);
  bind_moe(module);
  bind_llm(module);
  bind_reports(module);
  bind_inbox(module);
  bind_async_inbox(module);
  bind_events(module);
  bind_bell(module);
  bind_line(module);
  bind_export(module);
  bind_ipc(module);
  bind_attention(module);
}
