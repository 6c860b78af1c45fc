#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "engine/backlog.h"
#include "engine/draft_probe.h"

namespace expertly::python {
namespace {

// One thread at a time may use it.
class Engine : public LLM {
 public:
  using LLM::LLM;

  int64_t submit_request(std::vector<int> prompt, const SamplingParams& params, bool in_runs) {
    const int64_t request = submit(std::move(prompt), params);
    if (in_runs) backlog_.add(request);
    return request;
  }

  void cancel_request(int64_t request) {
    cancel(request);
    backlog_.remove(request);
  }

  Report report_step() { return report(step()); }
  Report report_pause(Pause mode) { return report(pause(mode)); }

 private:
  Report report(std::vector<Generated> events) { return backlog_.sift(stats(), std::move(events)); }

  Backlog backlog_;
};

void bind_options(nb::module_& module) {
  nb::class_<LlmOptions>(module, "LlmOptions")
      .def(nb::init<>())
      .def_rw("device", &LlmOptions::device)
      .def_rw("backend", &LlmOptions::backend)
      .def_rw("quantize", &LlmOptions::quantize, nb::arg().none())
      .def_rw("quantize_head", &LlmOptions::quantize_head, nb::arg().none())
      .def_rw("max_context", &LlmOptions::max_context, nb::arg().none())
      .def_rw("memory_fraction", &LlmOptions::memory_fraction)
      .def_rw("batch_invariant", &LlmOptions::batch_invariant)
      .def_rw("fp8_activations", &LlmOptions::fp8_activations)
      .def_rw("random_weights", &LlmOptions::random_weights)
      .def_rw("progress", &LlmOptions::progress)
      .def_rw("collective", &LlmOptions::collective, nb::arg().none())
      .def_rw("max_sequences", &LlmOptions::max_sequences, nb::arg().none())
      .def_rw("step_tokens", &LlmOptions::step_tokens, nb::arg().none())
      .def_rw("cache_tokens", &LlmOptions::cache_tokens, nb::arg().none())
      .def_rw("kv_format", &LlmOptions::kv_format)
      .def_rw("end_tokens", &LlmOptions::end_tokens)
      .def_rw("attention_ranks", &LlmOptions::attention_ranks, nb::arg().none())
      .def_rw("draft", &LlmOptions::draft)
      .def_rw("draft_tokens", &LlmOptions::draft_tokens, nb::arg().none());
  nb::enum_<LogprobsMode>(module, "LogprobsMode")
      .value("raw", LogprobsMode::raw)
      .value("tempered", LogprobsMode::tempered)
      .value("processed", LogprobsMode::processed);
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
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("min_tokens", &SamplingParams::min_tokens)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("masked", &SamplingParams::masked)
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs, nb::arg().none())
      .def_rw("prompt_logprobs_start", &SamplingParams::prompt_logprobs_start)
      .def_rw("logprobs_mode", &SamplingParams::logprobs_mode)
      .def_rw("max_logprobs", &SamplingParams::max_logprobs)
      .def_rw("return_ranks", &SamplingParams::return_ranks)
      .def_rw("return_candidates", &SamplingParams::return_candidates)
      .def_rw("allowed_token_ids", &SamplingParams::allowed_token_ids, nb::arg().none())
      .def_rw("bad_words", &SamplingParams::bad_words)
      .def_rw("cache_salt", &SamplingParams::cache_salt)
      .def("validate", &SamplingParams::validate);
  nb::enum_<Pause>(module, "Pause")
      .value("abort", Pause::abort)
      .value("retract", Pause::retract)
      .value("in_place", Pause::in_place);
}

// Each token's pairs of an int32 and a float. Making millions of tuples here would hold the GIL throughout.
std::vector<nb::bytes> packed_prompt_top_logprobs(const Generated& event) {
  std::vector<nb::bytes> rows;
  rows.reserve(event.prompt_top_logprobs.size());
  for (const TopLogprobs& top : event.prompt_top_logprobs) rows.push_back(bytes_of(top));
  return rows;
}

void bind_results(nb::module_& module) {
  nb::enum_<Finish>(module, "Finish")
      .value("running", Finish::running)
      .value("stop", Finish::stop)
      .value("length", Finish::length)
      .value("abort", Finish::abort)
      .value("error", Finish::error);
  nb::class_<Generated>(module, "Generated")
      .def_ro("request", &Generated::request)
      .def_ro("token", &Generated::token)
      .def_ro("logprob", &Generated::logprob)
      .def_ro("finish", &Generated::finish)
      .def_ro("top_logprobs", &Generated::top_logprobs)
      .def_prop_ro("experts", [](const Generated& event) { return bytes_of(event.experts); })
      .def_ro("weight_version", &Generated::weight_version)
      .def_ro("error", &Generated::error)
      .def_ro("cached_tokens", &Generated::cached_tokens)
      .def_ro("prompt_logprobs", &Generated::prompt_logprobs)
      .def_prop_ro("prompt_top_logprobs", &packed_prompt_top_logprobs)
      .def_ro("prompt_ranks", &Generated::prompt_ranks)
      .def_ro("queue_seconds", &Generated::queue_seconds)
      .def_ro("rank", &Generated::rank)
      .def_prop_ro("candidates", [](const Generated& event) { return bytes_of(event.candidates); });
  nb::class_<EngineStats>(module, "EngineStats")
      .def("__repr__", list_properties)
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("pages", &EngineStats::pages)
      .def_ro("free_pages", &EngineStats::free_pages)
      .def_ro("cached_pages", &EngineStats::cached_pages)
      .def_ro("steps", &EngineStats::steps)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_tokens", &EngineStats::cached_tokens)
      .def_ro("generated_tokens", &EngineStats::generated_tokens)
      .def_ro("drafted_tokens", &EngineStats::drafted_tokens)
      .def_ro("accepted_tokens", &EngineStats::accepted_tokens);

  nb::class_<ModelInfo>(module, "ModelInfo")
      .def("__repr__", list_properties)
      .def_ro("family", &ModelInfo::family)
      .def_ro("layers", &ModelInfo::layers)
      .def_ro("moe_layers", &ModelInfo::moe_layers)
      .def_ro("moe_layer_ids", &ModelInfo::moe_layer_ids)
      .def_ro("hidden_size", &ModelInfo::hidden_size)
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("max_positions", &ModelInfo::max_positions)
      .def_ro("attention", &ModelInfo::attention)
      .def_ro("moe", &ModelInfo::moe)
      .def_ro("end_tokens", &ModelInfo::end_tokens)
      .def_ro("bytes_by_format", &ModelInfo::bytes_by_format)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("active_bytes", &ModelInfo::active_bytes)
      .def_ro("routed_bytes", &ModelInfo::routed_bytes)
      .def_ro("host_bytes", &ModelInfo::host_bytes)
      .def_ro("state_bytes", &ModelInfo::state_bytes)
      .def_ro("kv_bytes_per_token", &ModelInfo::kv_bytes_per_token)
      .def_ro("kv_bytes_by_window", &ModelInfo::kv_bytes_by_window)
      .def_ro("has_mtp_head", &ModelInfo::has_mtp_head)
      .def_ro("has_weights", &ModelInfo::has_weights)
      .def_ro("why_not_on_gpu", &ModelInfo::why_not_on_gpu)
      .def_ro("warnings", &ModelInfo::warnings);
}

auto logits(Engine& llm, const std::vector<int>& tokens) {
  std::vector<float> values;
  {
    const nb::gil_scoped_release released;
    values = llm.logits(tokens);
  }
  return to_numpy(std::move(values), {tokens.size(), static_cast<size_t>(llm.info().vocab_size)});
}

auto trace(Engine& llm, const std::vector<int>& tokens, const std::vector<int>& step_tokens) {
  Trace trace;
  {
    const nb::gil_scoped_release released;
    trace = llm.trace(tokens, step_tokens);
  }
  const ModelInfo& info = llm.info();
  const auto by_layer = [&](std::vector<float>& values) {
    return to_numpy(std::move(values),
                    {static_cast<size_t>(info.layers), tokens.size(), static_cast<size_t>(info.hidden_size)});
  };
  return std::tuple(
      by_layer(trace.attention_input), by_layer(trace.attention_output), by_layer(trace.mlp_input),
      by_layer(trace.mlp_output),
      to_numpy(std::move(trace.experts), {tokens.size(), static_cast<size_t>(info.moe_layers),
                                          static_cast<size_t>(info.moe ? info.moe->routing.top_k : 0)}));
}

auto expert_load(Engine& llm, bool reset) {
  std::vector<int64_t> counts;
  {
    const nb::gil_scoped_release released;
    counts = llm.expert_load(reset);
  }
  const ModelInfo& info = llm.info();
  return to_numpy(std::move(counts), {static_cast<size_t>(info.moe_layers),
                                      static_cast<size_t>(info.moe ? info.moe->num_experts : 0)});
}

using Mask = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void allow_tokens(Engine& llm, int64_t request, const Mask& mask) {
  llm.allow_tokens(request, {mask.data(), mask.size()});
}

}  // namespace

void bind_llm(nb::module_& module) {
  bind_options(module);
  bind_results(module);
  module.def("inspect", &inspect, nb::arg("path"), nb::arg("quantize").none(),
             nb::arg("quantize_head") = nb::none(), WithoutGil());
  nb::class_<Engine>(module, "LLM")
      .def(nb::init<const std::filesystem::path&, const LlmOptions&>(), WithoutGil())
      .def_prop_ro("info", &LLM::info)
      .def_prop_ro("device", [](const Engine& llm) { return llm.device().name(); })
      .def_prop_ro("max_context", &LLM::max_context)
      .def_prop_ro("cache_bytes", &LLM::cache_bytes)
      .def_prop_ro("weight_version", &LLM::weight_version)
      .def_prop_ro("scratch_bytes", &LLM::scratch_bytes)
      .def_prop_ro("paused", &LLM::paused)
      .def_prop_ro("stalled", &LLM::stalled)
      .def("submit", &Engine::submit_request, nb::arg("prompt"), nb::arg("params"),
           nb::arg("in_runs") = false)
      .def("step", &Engine::report_step, WithoutGil())
      .def("cancel", &Engine::cancel_request)
      .def("allow_tokens", &allow_tokens)
      .def("defer_masks", &LLM::defer_masks)
      .def("pause", &Engine::report_pause, WithoutGil())
      .def("resume", &LLM::resume)
      .def("check_resume", &LLM::check_resume)
      .def("flush_cache", &LLM::flush_cache)
      .def("stats", &LLM::stats)
      .def("expert_load", &expert_load)
      .def("logits", &logits)
      .def("trace", &trace)
      .def("refit", &LLM::refit, WithoutGil())
      .def("refit_from", &LLM::refit_from, WithoutGil())
      .def("check_refit", &LLM::check_refit, WithoutGil())
      .def(
          "check_bucket",
          [](const Engine& llm, const std::vector<NamedTensor>& bucket) { llm.check_bucket(bucket); },
          WithoutGil())
      .def("checksums", &LLM::checksums, WithoutGil())
      .def("sleep", &LLM::sleep, WithoutGil())
      .def("park", &LLM::park, WithoutGil())
      .def("wake", &LLM::wake, WithoutGil());
  module.def(
      "simulate_acceptance", [](Engine& llm, float chance) { DraftProbe::simulate_acceptance(llm, chance); },
      WithoutGil());
  module.def(
      "set_draft_tokens",
      [](Engine& llm, std::optional<int> count) { DraftProbe::set_draft_tokens(llm, count); }, nb::arg("llm"),
      nb::arg("count").none(), WithoutGil());
  module.def(
      "head_logits",
      [](Engine& llm, const std::vector<int>& prompt, const SamplingParams& params) {
        return DraftProbe::head_logits(llm, prompt, params);
      },
      WithoutGil());
}

}  // namespace expertly::python
