"""Gemma 4's files as Google and others publish them."""

import numpy as np
import pytest
import torch
import transformers
from engine_support import complete, sampled, text
from family_judge import median_row_error
from published import LAYOUTS, encode_all, read_config, read_tensors, write_tensors
from refit_support import refit
from tiny_drafts import Eagle
from tiny_models import edit_tensors, randomized, save, tiny_config, tiny_model

import expertly as ex

FAMILY, TOKENS = "gemma4_text", text(80)
OPTIONS = {
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
}  # so that rounding cannot change the routing
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def their_logits(model):
    return model(torch.tensor([TOKENS])).logits[0]


def test_the_text_of_a_model_with_a_vision_tower(device, tmp_path):
    config = transformers.AutoConfig.for_model(
        "gemma4", text_config=tiny_config(FAMILY, pad_token_id=0, **OPTIONS), vision_config=dict(VISION)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    llm = ex.LLM(save(randomized(model), tmp_path), device)
    assert median_row_error(llm.logits(TOKENS), their_logits(model)) <= 0.01
    loaded = llm.checksums()
    llm.sleep(weights=True)
    llm.wake()
    refit(llm, model.named_parameters())  # which leave layer_scalar out
    assert llm.checksums() == loaded


def test_a_checkpoint_must_have_its_layer_scalars(tmp_path):
    with edit_tensors(save(tiny_model(FAMILY), tmp_path)) as tensors:
        del tensors["model.layers.1.layer_scalar"]
    with pytest.raises(ex.Error, match=r"missing tensors: model\.layers\.1\.layer_scalar"):
        ex.LLM(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("layout", "block"), [("ct-channel", ""), ("ct-nvfp4", ""), ("modelopt-nvfp4", "moe.")]
)
def test_quantised_releases_have_their_experts_one_by_one(layout, block, device, tmp_path):
    model = tiny_model(FAMILY, **OPTIONS)
    tensors, live = read_tensors(save(model, tmp_path)), dict(model.state_dict())
    views = {}  # of the live model's matrices
    for name in [name for name in tensors if ".experts." in name]:
        layer, stack = name.split("experts.")
        parts = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        del tensors[name]
        for expert, matrices in enumerate(live[name]):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                views[f"{layer}{block}experts.{expert}.{part}.weight"] = matrix
    stored, decoded = encode_all(tensors | views, LAYOUTS[layout].encode)
    LAYOUTS[layout].declare(
        write_tensors(tmp_path, stored), read_config(tmp_path), ["lm_head", "re:.*router.*"]
    )
    for name, values in decoded.items():
        (live | views)[name].copy_(values)
    rounds_activations = (device, layout) == ("cuda", "ct-channel")
    assert median_row_error(ex.LLM(tmp_path, device).logits(TOKENS), their_logits(model)) <= (
        0.12 if rounds_activations else 0.02
    )


def test_a_separate_draft_changes_no_token(device, tmp_path):
    folder = save(tiny_model(FAMILY), tmp_path / "model")
    plain, drafting = (
        ex.LLM(folder, device, batch_invariant=True, **options)
        for options in ({}, {"draft": Eagle().save(tmp_path / "draft"), "draft_tokens": 2})
    )
    np.testing.assert_array_equal(*(complete(llm, TOKENS, sampled(40)).logprobs for llm in (plain, drafting)))
    assert drafting.stats().drafted_tokens > 0


def test_load_moe_says_why_it_cannot_read_a_block(tmp_path):
    with pytest.raises(ex.Error, match="router and experts take different inputs"):
        ex.load_moe(save(tiny_model(FAMILY), tmp_path), 0, device="cpu")
