"""TRL's own GRPOTrainer, with rollouts from the engine."""

import copy
import runpy
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import transformers
import trl
from engine_support import complete, engine, folder, model, sampled, text
from server_support import serving
from tiny_models import save, tiny_model
from tiny_tokenizers import CHAT_TEMPLATE, EOS, write_byte_tokenizer, write_sentencepiece_tokenizer
from trl.generation import vllm_client

import expertly as ex
from expertly.trl import rollout_func

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "policy_gradient.py"))
ASK = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Good day"}]]

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


class Processor(transformers.ProcessorMixin):
    """It pads unless told not to, as some published ones do. Those need torchvision."""

    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(self, text, padding=True, **options):
        return super().__call__(text=text, padding=padding, **options)


def tokenizer_of(checkpoint, pad_token="<|end|>"):
    return transformers.AutoTokenizer.from_pretrained(checkpoint, pad_token=pad_token)


def record_gaps(trainer):
    """For each step, the median distance from the engine's log-probabilities to the trainer's."""
    gaps, score = [], trainer._generate_and_score_completions

    def scored(inputs):
        batch = score(inputs)
        ids, mask = (torch.cat([batch[f"prompt_{k}"], batch[f"completion_{k}"]], 1) for k in ("ids", "mask"))
        made = batch["completion_mask"].bool()
        with torch.no_grad():
            own = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, made.shape[1])[0]
        gaps.append(float((own - batch["sampling_per_token_logps"]).abs()[made].median()))
        return batch

    trainer._generate_and_score_completions = scored
    return gaps


def chat_trainer(tmp_path, llm, sleep=False, policy=None, processor=None, **settings):
    """By default its policy is not the engine's, and has sharp logits."""
    settings = {"max_completion_length": 12, "per_device_train_batch_size": 4, "max_steps": 2} | settings
    plain = {"use_cpu": True, "bf16": False, "save_strategy": "no"}
    return trl.GRPOTrainer(
        copy.deepcopy(policy or model(1)).requires_grad_(),
        lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids],
        trl.GRPOConfig(
            tmp_path, num_generations=2, learning_rate=1e-3, report_to="none", **plain, **settings
        ),
        datasets.Dataset.from_dict({"prompt": ASK}),
        processing_class=processor or tokenizer_of(folder()),
        rollout_func=rollout_func(llm, sleep=sleep),
    )


@pytest.mark.parametrize(("lora", "temperature"), [(False, 0.7), (True, 1.0)])
def test_grpo_raises_the_reward(tmp_path, lora, temperature):
    trainer = EXAMPLE["new_trainer"](str(tmp_path), 20, "cpu", None, lora, temperature)
    gaps = record_gaps(trainer)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"reward {rewards[0]:.3f} to {rewards[-1]:.3f}, largest median gap {max(gaps):.5f}")
    assert rewards[0] < 0.1 and rewards[-1] > 2 * rewards[0]
    assert len(gaps) == 20 and max(gaps) <= 0.04


@pytest.mark.parametrize(("temperature", "sleep"), [(0.7, False), (1.0, True)])
def test_log_probabilities_are_the_trainers(tmp_path, temperature, sleep):
    llm = engine("cpu")
    trainer = chat_trainer(tmp_path, llm, sleep, temperature=temperature, per_device_train_batch_size=16)
    trainer.train_dataset = datasets.Dataset.from_dict({"prompt": ASK * 4})
    gaps = record_gaps(trainer)
    trainer.train()
    print(f"median gaps {gaps}")
    assert len(gaps) == llm.weight_version == 2 and max(gaps) <= 0.04


def test_the_trainers_template_settings_and_step_count(tmp_path):
    llm, fresh = engine("cpu"), engine("cpu", 1)
    trainer = chat_trainer(tmp_path, llm, top_k=1, repetition_penalty=1.5)
    roll_out = trainer.rollout_func
    made = roll_out(ASK, trainer)
    assert made["prompt_ids"] == trainer._tokenize_prompts(ASK)[0]
    wanted = complete(fresh, made["prompt_ids"][0], ex.SamplingParams(12, repetition_penalty=1.5)).token_ids
    assert made["completion_ids"][0] == wanted

    trainer.generation_kwargs |= {"eos_token_id": wanted[3], "top_k": 0, "do_sample": False}
    assert roll_out(ASK, trainer)["completion_ids"][0] == wanted[: wanted.index(wanted[3]) + 1]
    assert roll_out(["Hi"], trainer)["prompt_ids"] == [list(b"Hi")]
    assert llm.weight_version == 1
    trainer.state.global_step += 1
    trainer.generation_kwargs["do_sample"] = True
    first, second = roll_out([ASK[0]] * 2, trainer)["completion_ids"]
    assert first != second and llm.weight_version == 2

    trainer.generation_kwargs["num_beams"] = 2
    with pytest.raises(ex.Error, match="generation_kwargs has num_beams"):
        roll_out(ASK, trainer)
    with pytest.raises(ex.Error, match="llm is 'a folder'"):
        rollout_func("a folder")


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_text_prompt_has_one_bos_whether_or_not_it_was_rendered(tmp_path, start):
    tokenizer = tokenizer_of(write_sentencepiece_tokenizer(tmp_path, chat_template=CHAT_TEMPLATE), "<unk>")
    trainer = chat_trainer(tmp_path, engine("cpu"), processor=tokenizer)
    made = trainer.rollout_func([f"{start}a b", f"{start}b"], trainer)["prompt_ids"]
    assert [tokenizer.convert_ids_to_tokens(ids) for ids in made] == [["<s>", "▁a", "▁b"], ["<s>", "▁b"]]


@pytest.fixture
def vision_trainer(tmp_path):
    """For a model that accepts images, and whose likeliest reply to ASK[0] starts with the image token."""
    policy = tiny_model("glm5_next_text", eos_token_id=EOS)
    checkpoint = write_byte_tokenizer(save(policy, tmp_path / "model"))
    llm, tokenizer = ex.LLM(checkpoint, "cpu", cache_tokens=1024, max_sequences=8), tokenizer_of(checkpoint)
    prompt = tokenizer.apply_chat_template(ASK[0], add_generation_prompt=True)["input_ids"]
    policy.config.image_token_id = int(llm.logits(prompt)[-1].argmax())
    template = CHAT_TEMPLATE.replace("message.content", "message.content[0].text")  # as TRL sends it
    return chat_trainer(tmp_path, llm, policy=policy, processor=Processor(tokenizer, template), max_steps=1)


def test_a_model_that_accepts_images_trains_on_text(vision_trainer):
    trainer, tokenizer = vision_trainer, vision_trainer.processing_class.tokenizer
    unpadded = tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
    assert trainer.rollout_func(ASK, trainer)["prompt_ids"] == unpadded
    assert trainer.rollout_func(["Hi", "Hello"], trainer)["prompt_ids"] == [list(b"Hi"), list(b"Hello")]
    gaps = record_gaps(trainer)
    trainer.train()
    assert len(gaps) == 1 and gaps[0] <= 0.04


def test_suppressed_tokens_are_never_drawn_and_take_no_probability(vision_trainer):
    trainer, image = vision_trainer, vision_trainer.model.config.image_token_id
    trainer.generation_kwargs |= {"max_new_tokens": 1, "temperature": 0.5}
    trainer.generation_kwargs["suppress_tokens"].append(10**6)  # transformers passes over such an id
    made = trainer.rollout_func([ASK[0]] * 32, trainer)
    with torch.no_grad():
        logits = trainer.model(torch.tensor(made["prompt_ids"][:1])).logits[0, -1] / 0.5
    assert logits.softmax(0)[image] > 0.1
    logits[image] = -torch.inf
    gaps = torch.tensor(made["logprobs"]) - logits.log_softmax(0)[torch.tensor(made["completion_ids"])]
    assert [image] not in made["completion_ids"] and gaps.abs().median() <= 0.04


def test_a_prompt_with_an_image_is_refused(vision_trainer):
    rows = {"prompt": ASK, "image": [PIL.Image.new("RGB", (8, 8))] * 2}
    vision_trainer.train_dataset = datasets.Dataset.from_dict(rows)
    with pytest.raises(ex.Error, match="a prompt has a part of type 'image', and Expertly takes text only"):
        vision_trainer.train()


@pytest.mark.parametrize("integer_ids", [True, False])
def test_trls_http_client_gets_each_tokens_candidates(device, monkeypatch, integer_ids):
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # which only weight updates use
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", integer_ids)
    prompts, settings = [text(5), text(9, 1)], {"n": 2, "temperature": 0.7, "top_k": 8, "top_p": 0.9}
    params = sampled(6, logprobs=3, logprobs_mode="processed", return_candidates=True, **settings)
    expected = [output for result in engine(device).generate(prompts, params) for output in result.outputs]

    settings |= {"max_tokens": 6, "logprobs": 3, "generation_kwargs": {"seed": 5, "ignore_eos": True}}
    with serving(engine(device), logprobs_mode="processed") as server:
        client = vllm_client.VLLMClient(server.url)
        reply = client.generate(prompts, return_sampling_mask=True, **settings)
        assert reply.pop("sampling_mask") == [[ids.tolist() for ids in own.candidates] for own in expected]
        assert reply == client.generate(prompts, **settings)  # by /v1/completions
    assert reply["completion_ids"] == [own.token_ids for own in expected]
    for own, ids, scores in zip(expected, reply["logprob_token_ids"], reply["logprobs"], strict=True):
        drawn = zip(own.token_ids, ids, scores, strict=True)
        assert [row[tokens.index(token)] for token, tokens, row in drawn] == own.logprobs
