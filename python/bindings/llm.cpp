#include "bindings.h"

namespace expertly::python {
namespace {

void bind_values(nb::module_& module) {
  nb::class_<LlmOptions>(module, "LlmOptions")
      .def(nb::init<>())
      .def_rw("device", &LlmOptions::device)
      .def_rw("quantize", &LlmOptions::quantize, nb::arg().none())
      .def_rw("max_context", &LlmOptions::max_context, nb::arg().none())
      .def_rw("memory_fraction", &LlmOptions::memory_fraction)
      .def_rw("batch_invariant", &LlmOptions::batch_invariant)
      .def_rw("random_weights", &LlmOptions::random_weights)
      .def_rw("progress", &LlmOptions::progress);
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens)
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("seed", &SamplingParams::seed, nb::arg().none())
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("top_logprobs", &SamplingParams::top_logprobs)
      .def_rw("return_experts", &SamplingParams::return_experts)
      .def("validate", &SamplingParams::validate);

  nb::enum_<Finish>(module, "Finish")
      .value("running", Finish::running)
      .value("stop", Finish::stop)
      .value("length", Finish::length);
  nb::class_<Generated>(module, "Generated")
      .def_ro("request", &Generated::request)
      .def_ro("token", &Generated::token)
      .def_ro("logprob", &Generated::logprob)
      .def_ro("finish", &Generated::finish)
      .def_ro("top_logprobs", &Generated::top_logprobs)
      .def_ro("experts", &Generated::experts);

  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("family", &ModelInfo::family)
      .def_ro("layers", &ModelInfo::layers)
      .def_ro("moe_layers", &ModelInfo::moe_layers)
      .def_ro("hidden_size", &ModelInfo::hidden_size)
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("max_positions", &ModelInfo::max_positions)
      .def_ro("attention", &ModelInfo::attention)
      .def_ro("moe", &ModelInfo::moe)
      .def_ro("end_tokens", &ModelInfo::end_tokens)
      .def_ro("bytes_by_format", &ModelInfo::bytes_by_format)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("kv_bytes_per_token", &ModelInfo::kv_bytes_per_token)
      .def_ro("has_weights", &ModelInfo::has_weights)
      .def_ro("why_not_on_gpu", &ModelInfo::why_not_on_gpu)
      .def_ro("warnings", &ModelInfo::warnings);
}

auto logits(LLM& llm, const std::vector<int>& tokens) {
  std::vector<float> values;
  {
    const nb::gil_scoped_release released;
    values = llm.logits(tokens);
  }
  return to_numpy(std::move(values), {tokens.size(), static_cast<size_t>(llm.info().vocab_size)});
}

}  // namespace

void bind_llm(nb::module_& module) {
  bind_values(module);
  module.def("inspect", &inspect, nb::arg(), nb::arg().none(), WithoutGil());
  nb::class_<LLM>(module, "LLM")
      .def(nb::init<const std::filesystem::path&, const LlmOptions&>(), WithoutGil())
      .def_prop_ro("info", &LLM::info)
      .def_prop_ro("device", [](const LLM& llm) { return llm.device().name(); })
      .def_prop_ro("max_context", &LLM::max_context)
      .def_prop_ro("cache_bytes", &LLM::cache_bytes)
      .def_prop_ro("weight_version", &LLM::weight_version)
      .def("submit", &LLM::submit)
      .def("step", &LLM::step, WithoutGil())
      .def("cancel", &LLM::cancel)
      .def("logits", &logits)
      .def("refit", &LLM::refit)
      .def("refit_from", &LLM::refit_from, WithoutGil())
      .def("checksums", &LLM::checksums, WithoutGil())
      .def("sleep", &LLM::sleep, WithoutGil())
      .def("wake", &LLM::wake, WithoutGil());
}

}  // namespace expertly::python
