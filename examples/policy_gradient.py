"""Reinforcement learning in miniature: transformers trains, Expertly generates, and a refit joins them.

A small Qwen3 MoE starts from random weights. Its prompt is a digit, and it is rewarded for counting on
from there: 7 -> 8 9 0 1 2 3. It never sees a right answer, only the scores of its own attempts.
"""

import argparse
import tempfile

import torch
import transformers

import expertly as ex

DIGITS = 10
LENGTH = 6  # of an answer
GROUP = 16  # attempts at each prompt


def new_policy() -> transformers.PreTrainedModel:
    config = transformers.Qwen3MoeConfig(
        vocab_size=16,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        max_position_embeddings=64,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def roll_out(llm: ex.LLM, step: int) -> torch.Tensor:
    """[DIGITS * GROUP, 1 + LENGTH]: each prompt, then an attempt at it."""
    prompts = [[digit] for digit in range(DIGITS) for _ in range(GROUP)]
    params = [
        ex.SamplingParams(max_tokens=LENGTH, temperature=1.0, ignore_eos=True, seed=step * len(prompts) + i)
        for i in range(len(prompts))
    ]
    return torch.tensor([r.prompt_token_ids + r.outputs[0].token_ids for r in llm.generate(prompts, params)])


def reward(tokens: torch.Tensor) -> torch.Tensor:
    """The share of an answer's tokens that follow from the one before."""
    return (tokens[:, 1:] == (tokens[:, :-1] + 1) % DIGITS).float().mean(dim=1)


def loss(policy: transformers.PreTrainedModel, tokens: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
    """REINFORCE against each group's mean reward. The entropy bonus keeps the policy exploring."""
    groups = rewards.view(DIGITS, GROUP)
    advantages = (groups - groups.mean(dim=1, keepdim=True)).view(-1, 1)
    choices = torch.distributions.Categorical(logits=policy(tokens[:, :-1]).logits)
    return -(advantages * choices.log_prob(tokens[:, 1:]) + 0.02 * choices.entropy()).mean()


def train(steps: int, device: str, quantize: str | None) -> list[float]:
    torch.manual_seed(0)
    policy = new_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        llm = ex.LLM(folder, device=device, quantize=quantize)

    curve = []
    for step in range(steps):
        tokens = roll_out(llm, step)
        rewards = reward(tokens)
        optimizer.zero_grad()
        loss(policy, tokens, rewards).backward()
        optimizer.step()
        with llm.refit() as refit:
            refit.load(policy.named_parameters())

        curve.append(rewards.mean().item())
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:3}  reward {curve[-1]:.2f}  {'#' * round(40 * curve[-1])}", flush=True)
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--device", default="auto", help="the engine's; the trainer stays on the CPU")
    parser.add_argument("--quantize", help="the engine's weight format, such as fp8")
    train(**vars(parser.parse_args()))
