"""The plug-in, against each family's own eager experts."""

import gc
import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import activate
from tiny_models import relative_error, save, tiny_model
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import expertly as ex
import expertly.transformers
from expertly.identify import identify

EXPERTS, HIDDEN, INNER, TOP_K = 6, 64, 48, 2
SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], INNER),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
}
DECORATED = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
CLASSES = [
    (path.parent.name, name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text(encoding="utf-8"))
]
REFUSED = {
    "aria": "transposed",
    "ergo": "transposed",
    "gpt_oss": "transposed",
    "muse_spark": "normalises",
    "openai_privacy_filter": "transposed",
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def small_experts(family, name):
    """The family's class, with its default activation and small sizes."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    configs = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    closest_first = sorted(
        (each for each in vars(configs) if each.endswith("Config") and each in configs.__all__),
        key=lambda each: (not name.startswith(each.removesuffix("Config")), "Text" not in each, -len(each)),
    )
    config = getattr(configs, closest_first[0])().get_text_config()
    derived = [key for key, member in vars(type(config)).items() if isinstance(member, property)]
    defaults = config.to_dict() | {
        key: getattr(config, key, None) for key in (*config.attribute_map, *derived)
    }
    experts = getattr(module, name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(experts).parameters else {}
    return filled(experts(SimpleNamespace(**defaults | SIZES), **layer))


def filled(experts):
    """Gate and up outputs spread to about 6, so that a wrong limit shows."""
    generator = torch.Generator().manual_seed(0)
    for parameter in experts.parameters():
        parameter.data = (0.75 * torch.randn(parameter.shape, generator=generator)).bfloat16().float()
    return experts.requires_grad_(False)


def inputs(device="cpu", tokens=33):
    generator = torch.Generator().manual_seed(1)
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    return x.to(device, torch.bfloat16), ids.to(device), weights.to(device, torch.bfloat16)


def eager_result(experts):
    experts.config._experts_implementation = "eager"
    x, ids, weights = inputs()
    return experts(x.float(), ids, weights.float())


def plugged(experts, device="cpu"):
    experts.config._experts_implementation = "expertly"
    return experts.to(device, torch.bfloat16)


def custom_experts(gate, **layout):
    @use_experts_implementation(**layout)
    class Custom(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.gate_up_proj = torch.nn.Parameter(torch.empty(EXPERTS, 2 * INNER, HIDDEN))
            self.down_proj = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN, INNER))
            self.gate_up_proj_bias = torch.nn.Parameter(torch.empty(EXPERTS, 2 * INNER))
            self.down_proj_bias = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN))

        def _apply_gate(self, gate_up):
            return gate(*gate_up.chunk(2, -1))

    return filled(Custom(SimpleNamespace()))


@pytest.mark.parametrize(("family", "name"), CLASSES)
def test_family_matches_or_is_refused(family, name, device):
    experts = small_experts(family, name)
    if family in REFUSED:
        with pytest.raises(ex.Error, match=f"{name}.*{REFUSED[family]}"):
            plugged(experts, device)(*inputs(device))
        return
    expected = eager_result(experts)
    assert relative_error(plugged(experts, device)(*inputs(device)), expected) < 0.01


def test_the_manual_lists_every_family():
    matching = {family for family, _ in CLASSES} - set(REFUSED)
    assert len(matching) >= 40
    assert {"kimi_linear", "laguna", "minimax_m2"} <= matching
    if transformers.__version__.startswith(("5.17.", "5.27.")):
        manual = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8")
        assert not [family for family, _ in CLASSES if f"`{family}`" not in manual]


def between(low, high):
    return st.integers(low * 100, high * 100).map(lambda hundredths: hundredths / 100)


@settings(max_examples=40)
@given(
    st.builds(ex.SwiGLU, st.none() | between(1, 200), between(1, 3), between(-2, 2))
    | st.builds(ex.SiTU, between(1, 30), st.none() | between(1, 100))
    | st.builds(ex.GeGLU, st.booleans())
)
def test_parameters_are_read_from_the_function(activation):
    assert identify(lambda gate, up: activate(activation, gate, up), gated=True) == activation


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: g.relu() * u,
        lambda g, u: ACT2FN["silu"](u) * g,
        lambda g, u: ACT2FN["silu"](g).clamp(max=7) * u.clamp(-7, 7),
        lambda g, u: ACT2FN["silu"](g.clamp(-7, 7)) * u.clamp(-7, 7),
        lambda g, u: ACT2FN["silu"](g.clamp(max=500)) * u,
        lambda g, u: ACT2FN["gelu_10"](g) * u,
        lambda g, u: ACT2FN["silu"](g) * u * 1.01,
        lambda g, u: ACT2FN["silu"](g) * u * torch.ones(INNER),
        lambda g, u: ACT2FN["silu"](g) * u / u.norm(dim=-1, keepdim=True),
    ],
)
def test_near_misses_are_refused(gate):
    with pytest.raises(ex.Error, match="activation is none of"):
        plugged(custom_experts(gate))(*inputs())


def test_interleaved_weights_are_refused():
    with pytest.raises(ex.Error, match="interleaved"):
        plugged(custom_experts(torch.mul, is_concatenated=False))(*inputs())


def test_situ_in_float32_with_biases(device):
    experts = custom_experts(lambda g, u: activate(ex.SiTU(4, 25), g.float(), u.float()), has_bias=True)
    experts.config._experts_implementation, experts.num_experts = "batched_mm", EXPERTS
    x, ids, weights = inputs()
    expected = experts(x.float(), ids, weights.float())
    assert relative_error(plugged(experts, device)(*inputs(device)), expected) < 0.01


def test_the_weights_are_the_modules_own(device):
    experts = plugged(small_experts("mixtral", "MixtralExperts"), device)
    before = experts(*inputs(device))
    experts.down_proj.data.mul_(2)
    assert torch.equal(experts(*inputs(device)), 2 * before)
    experts.down_proj.data = experts.down_proj.data.mT.contiguous().mT
    with pytest.raises(ex.Error, match="down must be contiguous"):
        experts(*inputs(device))


def test_experts_with_no_tokens_are_never_read(device):
    experts = plugged(small_experts("mixtral", "MixtralExperts"), device)
    x, ids, weights = inputs(device, tokens=129)
    ids[:, 0], ids[:, 1] = EXPERTS - 1, EXPERTS  # the second is expert parallelism's "not here"
    expected = experts(x, ids, weights)
    experts.gate_up_proj[:-1] = experts.down_proj[:-1] = torch.nan
    assert torch.equal(experts(x, ids, weights), expected)
    assert expected.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_refusals_are_the_same_when_compiled(compiled):
    def run(experts):
        return (torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts)(
            *inputs()
        )

    with pytest.raises(ex.Error, match="needs gradients"):
        run(plugged(small_experts("mixtral", "MixtralExperts")).requires_grad_())
    with pytest.raises(ex.Error, match="activation is none of"):
        run(plugged(custom_experts(torch.mul)))


@pytest.mark.parametrize("warm", [False, True])
def test_layers_that_share_compiled_code_keep_their_own_limits(warm):
    run = torch.compile(lambda experts, *args: experts(*args), fullgraph=True, backend="eager")
    for limit in (10.0, 2.0):
        experts = small_experts("deepseek_v4", "DeepseekV4Experts")
        experts.limit = limit
        expected = eager_result(experts)
        if warm:
            plugged(experts)(*inputs())
        assert relative_error(run(plugged(experts), *inputs()), expected) < 0.01


def test_the_operator_passes_torchs_checks():
    experts = plugged(small_experts("mixtral", "MixtralExperts"))
    weights = experts.gate_up_proj, experts.down_proj, None, None
    results = torch.library.opcheck(torch.ops.expertly.experts, (*inputs(), *weights, '["SwiGLU", {}]'))
    assert set(results.values()) == {"SUCCESS"}


def pretrained(folder, device, implementation):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    options = {"dtype": dtype, "experts_implementation": implementation, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2", "qwen2_moe"])
@torch.no_grad()
def test_whole_model(family, device, tmp_path):
    save(tiny_model(family, num_experts_per_tok=8), tmp_path)  # all experts: rounding cannot flip a choice
    tokens = torch.arange(24, device=device).reshape(2, 12)
    model = pretrained(tmp_path, device, "expertly")
    logits, expected = model(tokens).logits, pretrained(tmp_path, device, "eager")(tokens).logits
    assert 0 < relative_error(logits, expected) < 0.02
    assert model.generate(tokens, max_new_tokens=3, do_sample=False).shape == (2, 15)


@torch.no_grad()
def test_whole_model_compiles_to_one_graph(device, tmp_path):
    model = pretrained(save(tiny_model("mixtral"), tmp_path), device, "expertly")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    tokens = torch.arange(24, device=device).reshape(2, 12)
    logits = compiled(tokens, use_cache=False).logits
    assert torch.equal(logits, model(tokens, use_cache=False).logits)


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_experts():
    experts = plugged(small_experts("mixtral", "MixtralExperts"), "cuda")
    x, ids, weights = inputs("cuda")
    expected = experts(x, ids, weights)
    static = torch.zeros_like(x)
    gc.collect()  # freeing an earlier test's layer waits for the device, which would end the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(static, ids, weights)
    static.copy_(x)
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_float32_weights_are_refused_on_a_gpu():
    experts = plugged(small_experts("mixtral", "MixtralExperts"), "cuda").float()
    with pytest.raises(ex.Error, match="does not multiply"):
        experts(*inputs("cuda"))
