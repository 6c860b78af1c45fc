"""An output head that is, or is only said to be, the embedding."""

import numpy as np
import pytest
import safetensors.torch
import torch
from published import read_config, transformers_logits, write_tensors
from refit_support import refit, without
from tiny_models import edit_config, relative_error, save, tiny_model

import expertly as ex
from expertly import _core
from expertly.quantize import quantize_checkpoint

TOKENS = list(range(5, 245, 10))
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def model(seed=0, tied=True, **sizes):
    return tiny_model("llama", seed, tie_word_embeddings=tied, **sizes)


def weights(seed, **sizes):
    return {name: tensor.clone() for name, tensor in model(seed, **sizes).state_dict().items()}


def engine(folder, device="cpu"):
    return ex.LLM(folder, device, max_context=64)


def with_both(folder):
    write_tensors(save(model(), folder), weights(0))


def with_both_in_two_dtypes(folder):
    write_tensors(save(model(), folder), weights(0) | {HEAD: weights(0)[HEAD].bfloat16()})


def as_safetensors_saves_it(folder):
    safetensors.torch.save_model(model(), str(save(model(), folder) / "model.safetensors"), {"format": "pt"})
    assert EMBEDDING not in safetensors.torch.load_file(folder / "model.safetensors")


def with_a_trained_head(folder):
    edit_config(save(model(tied=False), folder, max_shard_size="200KB"), tie_word_embeddings=True)


@pytest.mark.parametrize(
    "write", [with_both, with_both_in_two_dtypes, as_safetensors_saves_it, with_a_trained_head]
)
def test_each_way_to_store_the_pair_gives_transformers_logits(write, device, tmp_path):
    write(folder := tmp_path / "model")
    llm = engine(folder, device)
    assert relative_error(llm.logits(TOKENS), transformers_logits(folder, TOKENS)) <= 0.02
    assert (HEAD in llm.checksums()) == (write is with_a_trained_head)
    assert _core.inspect(folder, None).weight_bytes == engine(folder).info.weight_bytes

    quantize_checkpoint(folder, tmp_path / "export", "bf16")
    assert engine(tmp_path / "export", device).checksums() == llm.checksums()
    assert read_config(tmp_path / "export")["tie_word_embeddings"] == (write is not with_a_trained_head)
    before = llm.checksums()
    llm.refit_from(folder)
    assert llm.checksums() == before


def only(tensors, name):
    return {name: tensors[name]}


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(
    "buckets",
    [
        lambda new: [new],
        lambda new: [only(new, HEAD), without(new, HEAD)],
        lambda new: [without(new, HEAD), only(new, HEAD)],
    ],
    ids=["together", "head first", "head last"],
)
def test_a_refit_takes_an_equal_head_and_refuses_another(buckets, partial, device, tmp_path):
    llm = engine(save(model(0), tmp_path / "old"), device)
    new = {name: tensor.to(device) for name, tensor in weights(1).items()}
    refit(llm, *buckets(new), partial=partial)
    assert llm.checksums() == engine(save(model(1), tmp_path / "new"), device).checksums()
    new[HEAD][-1, -1] += 1
    with pytest.raises(ex.Error, match="would untie lm_head"):
        refit(llm, *buckets(new), partial=partial)


def test_a_head_alone_is_the_embedding_only_in_a_whole_refit(device, tmp_path):
    llm = engine(save(model(0), tmp_path / "old"), device)
    refit(llm, without(weights(1), EMBEDDING))
    expected = engine(save(model(1), tmp_path / "new"), device).logits(TOKENS)
    refit(llm, only(weights(1), HEAD), partial=True)
    with pytest.raises(ex.Error, match="would untie"):
        refit(llm, only(weights(2), HEAD), partial=True)
    assert np.array_equal(llm.logits(TOKENS), expected)


def test_an_untying_checkpoint_or_bucket_writes_nothing(device, tmp_path):
    """The head takes several bands of scratch, and differs only in the last."""
    sizes = {"vocab_size": 60_000, "num_hidden_layers": 1}
    llm = engine(save(model(0, **sizes), tmp_path), device)
    before, new = llm.checksums(), weights(1, **sizes)
    refit(llm, only(weights(0, **sizes), HEAD), partial=True)
    new[HEAD][-1] = torch.zeros(160)
    for attempt in (lambda: refit(llm, new), lambda: llm.refit_from(write_tensors(tmp_path, new))):
        with pytest.raises(ex.Error, match="would untie"):
            attempt()
        assert llm.checksums() == before
