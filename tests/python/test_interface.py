"""The public names. A release promises them for good, so each one here was added on purpose."""

import dataclasses

import pytest
from engine_support import engine

import expertly as ex
import expertly.quantize


def public(value):
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    return {name for name in dir(value) if not name.startswith("_")} - fields


def test_the_modules_export_these_names():
    layer = "MoE create_moe load_moe Routing SwiGLU GeGLU ReLU2 SiTU"
    generation = "LLM AsyncLLM AsyncStream SamplingParams Result Completion Piece Trace"
    others = "Error DeviceError Refit SharedBucket Collective connect_ranks policy_tensors"
    assert set(ex.__all__) == set(f"{layer} {generation} {others}".split())
    assert set(expertly.quantize.__all__) == {"LayerReport", "quantize_checkpoint"}


def test_an_engine_has_these_members():
    generation = "generate stream chat chat_prompt logits trace stats expert_load"
    control = "pause resume paused flush_cache sleep wake failure"
    weights = "refit refit_from join_trainer weight_version checksums"
    facts = "tokenizer info device max_context cache_bytes scratch_bytes ranks"
    assert public(engine("cpu")) == set(f"{generation} {control} {weights} {facts}".split())


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        (
            ex.AsyncLLM,
            "submit generate call pause resume flush_cache refit_from sleep wake abort_all close stats",
        ),
        (ex.AsyncStream, "take cancel"),
        (ex.Refit, "load load_shared load_received commit abandon"),
        (ex.SharedBucket, "pack pack_in_turns close"),
        (ex.SwiGLU, "gpt_oss"),
        *((kind, "") for kind in (ex.SamplingParams, ex.Routing, ex.GeGLU, ex.ReLU2, ex.SiTU)),
    ],
)
def test_a_class_has_these_methods(kind, members):
    assert public(kind) == set(members.split())


def test_reports_print_their_fields():
    llm = engine("cpu")
    assert repr(llm.stats()).startswith("EngineStats(running=0, waiting=0, ")
    assert f"vocab_size={llm.info.vocab_size}, " in repr(llm.info)
    assert "object at" not in repr(llm.info)
