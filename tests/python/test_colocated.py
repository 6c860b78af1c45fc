"""A trainer and the engine take turns on one device."""

import copy

import peft
import pytest
import torch
from tiny_models import save, tiny_model

import expertly as ex
from expertly import _core

STEPS, WARM_UP = 20, 3  # by then the optimiser has its state, and the engine its graphs
LARGE = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_hidden_layers": 4}
PROMPTS = [[token, token + 1, token + 2] for token in range(32)]


def cycle(llm, policy, optimizer, step, free):
    """Roll out, sleep, train and refit. Returns the free memory asleep and awake."""
    params = [ex.SamplingParams(8, 1.0, seed=step * 100 + i, ignore_eos=True) for i in range(len(PROMPTS))]
    results = llm.generate(PROMPTS, params)
    awake = free()
    llm.sleep(weights=True)
    asleep = free()

    tokens = torch.tensor([r.prompt_token_ids + r.outputs[0].token_ids for r in results], device=llm.device)
    rewards = (tokens[:, 3:] % 2).float()
    choices = torch.distributions.Categorical(logits=policy(tokens[:, :-1]).logits[:, 2:])
    (-(rewards - rewards.mean()) * choices.log_prob(tokens[:, 3:])).mean().backward()
    optimizer.step()
    optimizer.zero_grad()

    llm.wake(kv_cache=False)
    with llm.refit() as refit:
        refit.load(ex.policy_tensors(policy))
    llm.wake()
    return asleep, awake


def train(folder, device, lora, steps, free, **shape):
    torch.manual_seed(0)
    policy = tiny_model("qwen3_moe", **shape).requires_grad_()
    options = {"device": device, "quantize": "fp8", "max_context": 64, "progress": False}
    llm = ex.LLM(save(policy, folder / "start"), memory_fraction=0.5, **options)
    first = llm.checksums()
    if lora:
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=experts)
        policy = peft.get_peft_model(policy, adapter)
    optimizer = torch.optim.Adam([p for p in policy.to(llm.device).parameters() if p.requires_grad], 1e-3)
    readings = [cycle(llm, policy, optimizer, step, free) for step in range(steps)]

    plain = copy.deepcopy(policy).merge_and_unload() if lora else policy
    fresh = ex.LLM(save(plain, folder / "end"), cache_tokens=256, **options)
    assert first != llm.checksums() == fresh.checksums()
    assert llm.weight_version == steps
    return llm, readings


@pytest.mark.parametrize("lora", [False, True])
def test_the_engine_follows_the_trainer_through_its_sleep(tmp_path, lora):
    train(tmp_path, "cpu", lora, 2, lambda: 0)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("lora", [False, True])
def test_a_shared_card_keeps_its_memory_flat(tmp_path, lora):
    def free():
        torch.cuda.empty_cache()
        return _core.free_memory("cuda")

    llm, readings = train(tmp_path, "cuda", lora, STEPS, free, **LARGE)
    asleep, awake = zip(*readings[WARM_UP:], strict=True)
    for name, sizes in (("asleep", asleep), ("awake", awake)):
        print(f"free MiB, {name}:", *(size >> 20 for size in sizes))
    assert min(asleep) - max(awake) >= llm.cache_bytes + 0.9 * llm.info.weight_bytes
    assert max(asleep) - min(asleep) <= 32 << 20
    assert max(awake) - min(awake) <= 32 << 20
