// For an engine whose ranks are other processes: what they send, and what the caller's process checks itself.
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "engine/report.h"
#include "engine/request.h"

namespace expertly::python {
namespace {

// Of the events that `advance` gives.
template <class Advance>
nb::bytes report_of(LLM& llm, const Advance& advance) {
  std::string bytes;
  {
    const nb::gil_scoped_release released;
    Report report{.events = advance()};
    report.stats = llm.stats();
    bytes = report.pack();
  }
  return nb::bytes(bytes.data(), bytes.size());
}

// The stats, the events, and the requests that they end.
auto read_report(const nb::bytes& bytes) {
  Report report = Report::unpack({bytes.c_str(), bytes.size()});
  std::vector<int64_t> ended;
  for (const Generated& event : report.events) {
    if (event.finish != Finish::running) ended.push_back(event.request);
  }
  return std::tuple(report.stats, std::move(report.events), std::move(ended));
}

// Throws what LLM::submit would for this request.
void check_request(std::vector<int> prompt, const SamplingParams& params, int vocab_size,
                   std::vector<int> end_tokens, int max_context) {
  make_sequence(std::move(prompt), params, {.vocab_size = vocab_size, .end_tokens = std::move(end_tokens)},
                max_context);
}

}  // namespace

void bind_remote(nb::module_& module) {
  module.def("report", [](LLM& llm) { return report_of(llm, [] { return std::vector<Generated>(); }); });
  module.def("report_step", [](LLM& llm) { return report_of(llm, [&] { return llm.step(); }); });
  module.def("report_pause",
             [](LLM& llm, Pause mode) { return report_of(llm, [&] { return llm.pause(mode); }); });
  module.def("read_report", &read_report);
  module.def("with_unfinished", &with_unfinished);
  module.def("check_request", &check_request);
}

}  // namespace expertly::python
