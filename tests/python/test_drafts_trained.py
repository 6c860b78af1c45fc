"""Real acceptance: a small model and its head, trained here on a Markov chain of the second order."""

import numpy as np
import torch
from engine_support import sampled
from tiny_heads import Head, save_with_head
from tiny_models import tiny_model

import expertly as ex

SYMBOLS = 6
SIZES = {"vocab_size": 16, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
}


def sentences(chances, count, length):
    tokens = torch.randint(SYMBOLS, (count, length))
    for at in range(2, length):
        tokens[:, at] = torch.multinomial(chances[tokens[:, at - 2], tokens[:, at - 1]], 1)[:, 0]
    return tokens


def train(model, head, chances):
    """The head also learns from its own states, as it will read them for the second draft."""
    optimizer = torch.optim.Adam(
        [*model.requires_grad_().parameters(), *head.requires_grad_().parameters()], 3e-3
    )
    for _ in range(150):
        tokens = sentences(chances, 12, 24)
        states = [model.model(tokens, use_cache=False).last_hidden_state]
        for ahead in (1, 2):
            states.append(head(model.model.embed_tokens(tokens[:, ahead:]), states[-1][:, :-1]))
        losses = [
            torch.nn.functional.cross_entropy(model.lm_head(hidden[:, :-1]).mT, tokens[:, ahead + 1 :])
            for ahead, hidden in enumerate(states)
        ]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()


def test_a_trained_head_is_accepted_at_any_temperature(device, tmp_path):
    torch.manual_seed(0)
    chances = (2.5 * torch.randn(SYMBOLS, SYMBOLS, SYMBOLS)).softmax(-1)
    model = tiny_model("glm4_moe", **SIZES)
    head = Head(model, **SIZES)
    train(model, head, chances)
    heads = {"trained": head, "random": Head(model, **SIZES)}
    prompts, acceptance = sentences(chances, 16, 4).tolist(), {}
    options = {"batch_invariant": True, "max_sequences": 16, "max_context": 64}
    for name, each in heads.items():
        folder = save_with_head(model, each, tmp_path / name)
        plain = ex.LLM(folder, device, **options)
        for temperature in (0, 1):
            llm = ex.LLM(folder, device, **options, draft="mtp", draft_tokens=2)
            params = [sampled(19, temperature=temperature, seed=seed) for seed in range(len(prompts))]
            assert llm.generate(prompts, params) == plain.generate(prompts, params)
            acceptance[name, temperature] = llm.stats().accepted_tokens / llm.stats().drafted_tokens
    print(acceptance)
    assert np.min([acceptance["trained", 0], acceptance["trained", 1]]) > 0.7
    assert np.max([acceptance["random", 0], acceptance["random", 1]]) < 0.3
