"""The times and lengths of requests, under our names and vLLM's."""

import pytest
from engine_support import engine, text
from prometheus_client.parser import text_string_to_metric_families
from server_support import NAME, saying, serving, until
from tiny_tokenizers import EOS

# What the panels of vLLM's Grafana dashboard query.
DASHBOARD = """e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
inter_token_latency_seconds_bucket num_requests_running num_requests_waiting
time_to_first_token_seconds_bucket kv_cache_usage_perc request_prompt_tokens_bucket
request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
request_prefill_time_seconds_sum request_decode_time_seconds_sum request_max_num_generation_tokens_sum"""


def scrape(server):
    """By name, and the bucket or the reason if there is one."""
    shown = {}
    for family in text_string_to_metric_families(server.get("/metrics")):
        for name, labels, value, *_ in family.samples:
            assert not name.startswith("vllm:") or labels["model_name"] == NAME
            detail = labels.get("le") or labels.get("finished_reason")
            shown[(name, detail) if detail else name] = value
    return shown


def test_requests_are_counted_and_timed(device):
    with serving(engine(device), enable_refit=True) as server:
        server.post("/v1/completions", prompt=text(70), n=2, max_tokens=12, ignore_eos=True, stream=True)
        with saying([97, 98, EOS]):
            server.post("/v1/completions", prompt=text(3))
        server.post("/pause_generation")
        left = server.send("/v1/completions", {"prompt": "a"})
        server.wait_for_load(1)
        assert scrape(server)["vllm:num_requests_waiting"] == 1
        left.close()
        until(lambda: scrape(server)["expertly_completions_total", "abort"] == 1)
        shown = scrape(server)

    names = {key if isinstance(key, str) else key[0] for key in shown}
    assert {f"vllm:{name}" for name in DASHBOARD.split()} <= names
    assert [shown["vllm:request_success_total", why] for why in ("length", "stop", "error")] == [2, 1, 0]
    assert (shown["expertly_prompt_length_sum"], shown["expertly_output_length_sum"]) == (143, 27)
    assert [shown["vllm:request_prompt_tokens_bucket", bound] for bound in ("2.0", "5.0", "100.0")] == [
        0,
        1,
        3,
    ]
    assert shown["vllm:inter_token_latency_seconds_count"] == 11 + 11 + 2
    parts = sum(shown[f"expertly_{part}_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(shown["expertly_completion_seconds_sum"])
    assert shown["expertly_between_tokens_seconds_sum"] == pytest.approx(shown["expertly_decode_seconds_sum"])
