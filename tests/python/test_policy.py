"""A live trainer's tensors: wrappers, adapters and shards, and tensors that have no plain memory."""

import copy
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from engine_support import engine, folder, model
from refit_support import refit
from tiny_models import FAMILIES, save, tiny_model
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import expertly as ex

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LORA = {"target_modules": ["o_proj", "lm_head"], "target_parameters": EXPERTS}
NORM = "model.norm.weight"


def with_adapter(policy, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(copy.deepcopy(policy), peft.LoraConfig(r=4, **options))


def assert_same(pairs, expected):
    pairs = list(pairs)
    assert sorted(name for name, _ in pairs) == sorted(expected)
    for name, tensor in pairs:
        assert torch.equal(tensor.float(), expected[name]), name


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_model_gives_its_state_with_no_copy(family):
    policy = tiny_model(family)
    pointers = {name: tensor.data_ptr() for name, tensor in policy.state_dict().items()}
    assert {name: tensor.data_ptr() for name, tensor in ex.policy_tensors(policy)} == pointers


def test_a_tied_head_comes_once():
    names = dict(ex.policy_tensors(tiny_model("qwen3_moe", tie_word_embeddings=True)))
    assert "model.embed_tokens.weight" in names and "lm_head.weight" not in names


def test_wrappers_leave_the_names(world):
    policy = copy.deepcopy(model(1, "deepseek_v3")).requires_grad_()
    layers = policy.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(checkpoint_wrapper(layers[1]))
    llm = engine("cpu", family="deepseek_v3")
    refit(llm, ex.policy_tensors(torch.compile(torch.nn.parallel.DistributedDataParallel(policy))))
    assert llm.checksums() == engine("cpu", 1, "deepseek_v3").checksums()  # with the correction bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_parameters": EXPERTS},
        {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"], "trainable_token_indices": [3, 5]},
    ],
)
def test_adapters_are_merged_in_float32_and_the_policy_is_untouched(options, dtype):
    policy = with_adapter(copy.deepcopy(model()).to(dtype), **options)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += 0.01
    before = copy.deepcopy(policy.state_dict())
    with torch.autocast("cpu"):
        merged = list(ex.policy_tensors(policy))
    assert all(torch.equal(tensor, before[name]) for name, tensor in policy.state_dict().items())
    with policy.disable_adapter():
        assert_same(ex.policy_tensors(policy), model().state_dict())
    assert_same(merged, policy.float().merge_and_unload().state_dict())


def test_only_the_active_adapter_counts_and_only_once():
    policy = with_adapter(model())
    expected = with_adapter(model()).merge_and_unload().state_dict()
    policy.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    assert_same(ex.policy_tensors(policy), expected)
    policy.merge_adapter()
    assert_same(ex.policy_tensors(policy), expected)


def test_what_cannot_be_merged_is_named():
    with pytest.raises(ex.Error, match="model is a dict"):
        ex.policy_tensors({})
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ex.Error, match="learned prompt"):
        list(ex.policy_tensors(peft.get_peft_model(copy.deepcopy(model()), prompt)))
    policy = with_adapter(model())
    policy.model.model.layers[0].self_attn.q_proj.base_layer.to(torch.float8_e4m3fn)
    with pytest.raises(ex.Error, match=r"model\.layers\.0\.self_attn\.q_proj is quantised"):
        list(ex.policy_tensors(policy))


@pytest.mark.parametrize("path", ["load", "shared"])
def test_merged_tensors_are_not_held(path, monkeypatch):
    made, most, take = [], [], type(ex.policy_tensors(model())).__next__

    def watched(self):
        name, tensor = take(self)
        made.append(weakref.ref(tensor))
        most.append(sum(each() is not None for each in made))
        return name, tensor

    tensors, llm = ex.policy_tensors(with_adapter(model())), engine("cpu")
    monkeypatch.setattr(type(tensors), "__next__", watched)
    with llm.refit() as opened, ex.SharedBucket(1 << 24, "cpu") as bucket:
        if path == "load":
            opened.load(tensors)
        else:
            opened.load_shared(*bucket.pack_in_turns(tensors))
    assert max(most) <= 2 < len(most)


def sharded_trainer(rank, start, expected, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh, policy = DeviceMesh("cpu", [0, 1]), with_adapter(model(1, "deepseek_v3"), **LORA)
    for module in (*policy.model.model.layers, policy):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with torch.no_grad():
        policy(torch.tensor([[1, 2]]))  # leaves the root's parameters gathered, in BF16
    llm = ex.LLM(start, "cpu", progress=False)
    with pytest.raises(ex.Error, match=r"DTensor.*policy_tensors"):
        refit(llm, policy.model.model.layers[0].named_parameters())
    with ex.SharedBucket(1 << 20, "cpu") as bucket, ex.SharedBucket(1, "cpu") as tiny:
        if rank == 0:  # its refusal must not leave the other rank waiting in a gather
            with pytest.raises(ex.Error, match="the bucket holds 1"):
                next(tiny.pack_in_turns(ex.policy_tensors(policy)))
            refit(llm, ex.policy_tensors(policy))
        else:
            list(ex.policy_tensors(policy))
            with llm.refit() as opened:
                for description in bucket.pack_in_turns(ex.policy_tensors(policy)):
                    opened.load_shared(description)
    assert llm.checksums() == expected
    dist.destroy_process_group()


def test_fsdp2_on_two_ranks_equals_a_fresh_load(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    merged = save(with_adapter(model(1, "deepseek_v3"), **LORA).merge_and_unload(), tmp_path / "merged")
    expected = ex.LLM(merged, "cpu").checksums()
    torch.multiprocessing.spawn(sharded_trainer, (folder(0, "deepseek_v3"), expected, tmp_path / "store"), 2)


def freed(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


def fake(tensor):
    return FakeTensorMode().from_tensor(tensor)


WITHOUT_MEMORY = {
    "sharded": lambda tensor, mesh: distribute_tensor(tensor, mesh),
    "wrapper": lambda tensor, _: TwoTensor(tensor, tensor),
    "freed": lambda tensor, _: freed(tensor),
    "shrunk": lambda tensor, _: freed(tensor, 16),
    "freed view": lambda tensor, _: freed(tensor.repeat(1, 2)[:, ::2]),
    "meta": lambda tensor, _: tensor.to("meta"),
    "fake": lambda tensor, _: fake(tensor),
    "zero": lambda tensor, _: torch._efficientzerotensor(tensor.shape),
    "functional": lambda tensor, _: torch._to_functional_tensor(tensor),
    "nested": lambda tensor, _: torch.nested.as_nested_tensor(list(tensor)),
    "lazy": lambda tensor, _: torch.nn.UninitializedParameter(),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_a_tensor_without_plain_memory_is_refused_on_every_path(kind, world):
    tensor = WITHOUT_MEMORY[kind](torch.ones(2, 128), world)
    llm, moe = engine("cpu"), ex.create_moe(2, 128, 128, ex.Routing(1), device="cpu")
    x, ids = torch.ones(2, 128), torch.zeros(2, 1, dtype=torch.int32)
    with ex.SharedBucket(1 << 16, "cpu") as bucket:
        for call in (
            lambda: refit(llm, {NORM: tensor}),
            lambda: bucket.pack({NORM: tensor}),
            lambda: list(bucket.pack_in_turns({NORM: tensor})),
            lambda: moe.load_weights({"gate.weight": tensor}),
            lambda: moe(tensor),
            lambda: moe(x, out=tensor),
            lambda: moe.experts(x, ids, tensor),
            lambda: moe.route(x, tensor),
        ):
            with pytest.raises(ex.Error, match="cannot be read"):
                call()


def test_a_source_may_reuse_its_buffer():
    def through_one_buffer():
        buffer = torch.empty(1 << 20)
        for name, tensor in model(1).state_dict().items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    llm = engine("cpu")
    with llm.refit() as opened, ex.SharedBucket(1 << 21, "cpu") as bucket:
        for description in bucket.pack_in_turns(through_one_buffer()):
            opened.load_shared(description)
    assert llm.checksums() == engine("cpu", 1).checksums()
