"""Reinforcement learning in miniature: TRL's GRPOTrainer trains, and Expertly generates.

A small Qwen3 MoE starts from random weights. Its prompt is a digit, and it is rewarded for counting on
from there: 7 -> 8 9 0 1 2 3. It never sees a right answer, only the scores of its own attempts.

Needs `pip install 'expertly[trl]' peft`.
"""

import argparse
import tempfile
from itertools import pairwise

import datasets
import peft
import tokenizers
import transformers
import trl

import expertly as ex
from expertly.trl import rollout_func

DIGITS = "0123456789"
WORDS = [*DIGITS, *"abcde", "<end>"]
LENGTH = 6  # of an answer
GROUP = 16  # attempts at each prompt


def new_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def new_policy() -> transformers.PreTrainedModel:
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(WORDS),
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


def counting(prompts: list[str], completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of an answer's tokens that follow from the one before. A digit's id is its value."""
    return [
        sum(after == (before + 1) % len(DIGITS) for before, after in pairwise([int(prompt), *ids])) / LENGTH
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def new_trainer(
    folder: str, steps: int, device: str, quantize: str | None, lora: bool, temperature: float = 1.0
) -> trl.GRPOTrainer:
    transformers.set_seed(0)
    new_policy().save_pretrained(folder)
    llm = ex.LLM(folder, device=device, quantize=quantize, progress=False)
    settings = trl.GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=5e-3 if lora else 1e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=len(DIGITS) * GROUP,
        num_generations=GROUP,
        max_completion_length=LENGTH,
        temperature=temperature,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    adapter = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        modules_to_save=["lm_head"],  # a random one is too weak to be left frozen
    )
    return trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        counting,
        settings,
        datasets.Dataset.from_dict({"prompt": list(DIGITS)}),
        processing_class=new_tokenizer(),
        peft_config=adapter if lora else None,
        rollout_func=rollout_func(llm),
    )


def train(steps: int, device: str, quantize: str | None, lora: bool = False) -> list[float]:
    """The mean reward of each step."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(folder, steps, device, quantize, lora)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--device", default="auto", help="the engine's; the trainer stays on the CPU")
    parser.add_argument("--quantize", help="the engine's weight format, such as fp8")
    parser.add_argument("--lora", action="store_true", help="train an adapter, and not the weights")
    for step, reward in list(enumerate(train(**vars(parser.parse_args()))))[::10]:
        print(f"step {step:3}  reward {reward:.2f}  {'#' * round(40 * reward)}")
