"""Quantising the output head."""

import numpy as np
import pytest
import torch
import transformers
from command_line import facts, output, refusal
from layer_reference import FORMATS
from published import read_config, read_tensors
from refit_support import refit
from tiny_models import relative_error, save, tiny_model

import expertly as ex
from expertly.quantize import quantize_checkpoint

TOKENS = list(range(5, 245, 10))
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def model(seed=0, tied=False):
    return tiny_model("llama", seed, tie_word_embeddings=tied).bfloat16()


def engine(folder, device="cpu", quantize=None, **options):
    return ex.LLM(folder, device, quantize, max_context=64, **options)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_only_the_head_is_rounded(format, device, tmp_path):
    save(model(), tmp_path)
    exact, rounded = engine(tmp_path, device), engine(tmp_path, device, quantize_head=format)
    assert {name for name, _ in rounded.checksums().items() - exact.checksums().items()} == {HEAD}
    assert rounded.info.active_bytes < exact.info.active_bytes
    judge = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = judge(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert relative_error(rounded.logits(TOKENS), expected) < (0.06 if "fp8" in format else 0.15)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_tied_head_is_a_copy_that_follows_refits(format, device, tmp_path):
    new = {name: tensor.clone() for name, tensor in model(1, tied=True).state_dict().items()}
    for name in (HEAD, EMBEDDING):
        new[name] /= 8  # shows a scale that remembers the old weights
    tied, untied = (
        engine(save(model(tied=each), tmp_path / str(each)), device, quantize_head=format)
        for each in (True, False)
    )
    assert tied.info.bytes_by_format == untied.info.bytes_by_format
    assert tied.info.active_bytes == untied.info.active_bytes
    tied.sleep(weights=True)
    tied.wake()
    for llm in (tied, untied):
        refit(llm, new)
    np.testing.assert_array_equal(tied.logits(TOKENS), untied.logits(TOKENS))


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_export_equals_quantising_at_load(format, tmp_path):
    source, export = save(model(), tmp_path / "source"), tmp_path / "export"
    assert "lm_head" in output("quantize", source, export, "--format", format, "--quantize-head", format)
    assert engine(export).checksums() == engine(source, quantize=format, quantize_head=format).checksums()
    assert any(name.startswith("lm_head.weight_scale") for name in read_tensors(export))
    assert "lm_head" not in str(read_config(export)["quantization_config"])
    with pytest.raises(ex.Error, match=f"lm_head is stored as {format} and cannot become nvfp4"):
        engine(export, quantize_head="nvfp4")


def test_a_quantised_checkpoint_takes_another_format_for_its_head(tmp_path):
    quantize_checkpoint(source := save(model(), tmp_path / "source"), export := tmp_path / "export", "int4")
    expected = engine(source, quantize="int4", quantize_head="fp8").checksums()
    assert engine(export, quantize_head="fp8").checksums() == expected
    assert "fp8" in facts("inspect", export, "--quantize-head", "fp8")["formats"]


@pytest.mark.parametrize(("tied", "head", "named"), [(True, "fp8", "tied"), (False, "int4", "one format")])
def test_an_export_that_cannot_hold_the_head_is_refused(tied, head, named, tmp_path):
    source, export = save(model(tied=tied), tmp_path / "source"), tmp_path / "export"
    assert named in refusal("quantize", source, export, "--format", "fp8", "--quantize-head", head)
    assert not export.exists()
