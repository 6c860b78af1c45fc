"""A MoE block in float64, and random weights for it in each format, made and decoded without our code."""

import torch

import expertly as ex

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
FORMATS = ["bf16", "fp8", "fp8-ue8m0", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4"]


def activate(activation, gate, up):
    match activation:
        case ex.ReLU2():
            return up.relu() ** 2
        case ex.GeGLU(approximate):
            return torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none") * up
        case ex.SiTU(beta, cap):
            return beta * (gate / beta).tanh() * gate.sigmoid() * (cap * (up / cap).tanh() if cap else up)
        case ex.SwiGLU(limit, alpha, offset):
            limit = limit or torch.inf
            gate = gate.clamp(max=limit)
            return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + offset)


def choose(rule, logits, correction=0):
    """The ids, best first, and their weights."""
    if rule.soft_cap:
        logits = rule.soft_cap * (logits / rule.soft_cap).tanh()
    scores = {
        "softmax": logits.softmax(-1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": logits.exp().log1p().sqrt(),
    }[rule.scoring]
    ranking = (scores + correction).unflatten(-1, (rule.groups, -1))
    by_best = rule.group_score == "max" if rule.group_score else rule.scoring == "softmax"
    group_scores = ranking.sort(descending=True).values[..., : 1 if by_best else 2].sum(-1)
    places = group_scores.argsort(descending=True, stable=True).argsort()
    ranking = ranking.masked_fill(places[..., None] >= rule.top_groups, -torch.inf).flatten(-2)
    ids = ranking.argsort(descending=True, stable=True)[:, : rule.top_k]
    weights = scores.gather(-1, ids)
    return ids, rule.scale * (weights / weights.sum(-1, keepdim=True) if rule.normalize else weights)


def round_to_fp8(x):
    """As the GPU rounds the input of an FP8 product: a scale for each token's 128 channels."""
    blocks = x.bfloat16().double().split(128, -1)
    scales = [block.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448 for block in blocks]
    return torch.cat(
        [(b / s).to(torch.float8_e4m3fn).double() * s for b, s in zip(blocks, scales, strict=True)], -1
    )


def random_matrix(weight_format, rows, cols, generator):
    """One module's tensors, by suffix. Its values have a spread near 1 / sqrt(cols)."""
    where = {"generator": generator, "device": generator.device}
    spread = cols**-0.5

    def scales(shape, size):
        return (0.5 + torch.rand(shape, **where)) * size

    if weight_format == "bf16":
        return {"weight": (torch.randn(rows, cols, **where) * spread).bfloat16()}
    if weight_format.startswith("fp8"):
        grid = (-(-rows // 128), -(-cols // 128))
        scale = scales({"fp8-channel": (rows, 1), "fp8-tensor": ()}.get(weight_format, grid), spread / 64)
        return {
            "weight": (torch.randn(rows, cols, **where) * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
            "weight_scale": scale.log2().round().exp2() if weight_format == "fp8-ue8m0" else scale,
        }
    codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, **where)
    if weight_format == "int4":
        scale = scales((rows, cols // 32), spread / 4.6).bfloat16()
        return {"weight_packed": codes.view(torch.int32), "weight_scale": scale}
    if weight_format == "mxfp4":
        exponents = scales((rows, cols // 32), spread / 3).log2().round() + 127
        return {"weight_packed": codes, "weight_scale": exponents.to(torch.uint8)}
    return {
        "weight_packed": codes,
        "weight_scale": scales((rows, cols // 16), 100).to(torch.float8_e4m3fn),
        "weight_scale_2": scales((), spread / 300),
    }


def decode(tensors, module):
    scale = tensors.get(f"{module}.weight_scale")
    if (weight := tensors.get(f"{module}.weight")) is not None:
        if scale is None:
            return weight.double()
        if scale.ndim == 2 and len(scale) < len(weight):
            scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[
                : len(weight), : weight.shape[1]
            ]
        return weight.double() * scale
    packed = tensors[f"{module}.weight_packed"]
    codes = torch.stack([packed.view(torch.uint8) & 15, packed.view(torch.uint8) >> 4], -1).flatten(-2).long()
    values = codes - 8 if packed.dtype == torch.int32 else torch.tensor(E2M1, device=codes.device)[codes]
    scale = (scale.double() - 127).exp2() if scale.dtype == torch.uint8 else scale.double()
    scale = scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)
    return values.double() * scale * tensors.get(f"{module}.weight_scale_2", 1)


class Reference:
    """Takes create_moe's arguments. `tensors` holds random weights, on `home`."""

    def __init__(self, home="cpu", **options):
        defaults = {"num_experts": 8, "hidden_size": 160, "intermediate_size": 96, "weight_format": "bf16"}
        self.options = defaults | {"routing": ex.Routing(2), "activation": ex.SwiGLU()} | options
        self.generator = torch.Generator(home).manual_seed(0)
        self.tensors = {}
        self.fp8_activations = options.get("fp8_activations", False)
        option = self.options.get
        experts, hidden, latent = option("num_experts"), option("hidden_size"), option("latent_size")
        self._add_linear("gate", experts, hidden, bias=option("routing").logit_bias)
        inner, weight_format = option("intermediate_size"), option("weight_format")
        for expert in range(experts):
            self._add_mlp(f"experts.{expert}", latent or hidden, inner, weight_format, option("expert_bias"))
        if option("shared_size"):
            shared_format = "bf16" if option("shared_bf16") else weight_format
            self._add_mlp("shared_experts", hidden, option("shared_size"), shared_format)
        if option("shared_gate"):
            self._add_linear("shared_expert_gate", 1, hidden)
        if latent:
            self._add_linear("routed_expert_down_proj", latent, hidden)
            self._add_linear("routed_expert_up_proj", hidden, latent)
        if option("latent_norm_eps"):
            self.tensors["routed_expert_norm.weight"] = 1 + self.random(latent, spread=0.2)

    def random(self, *shape, spread=1.0):
        return (
            spread * torch.randn(shape, generator=self.generator, device=self.generator.device)
        ).bfloat16()

    def _add_linear(self, module, rows, cols, weight_format="bf16", bias=False):
        for suffix, tensor in random_matrix(weight_format, rows, cols, self.generator).items():
            self.tensors[f"{module}.{suffix}"] = tensor
        if bias:
            self.tensors[f"{module}.bias"] = self.random(rows, spread=0.5)

    def _add_mlp(self, module, hidden, inner, weight_format, bias=False):
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        if self.options["activation"] == ex.ReLU2():
            del shapes["gate_proj"]
        for part, shape in shapes.items():
            self._add_linear(f"{module}.{part}", *shape, weight_format, bias)

    def layer(self, device):
        moe = ex.create_moe(**self.options, device=device)
        moe.load_weights(self.tensors)
        return moe

    def inputs(self, tokens, device="cpu", spread=1.0):
        return self.random(tokens, self.options["hidden_size"], spread=spread).to(device)

    def linear(self, module, x):
        return x @ decode(self.tensors, module).T + self.tensors.get(f"{module}.bias", 0)

    def mlp(self, module, x):
        quantized = f"{module}.up_proj.weight_scale" in self.tensors
        rounded = round_to_fp8 if self.fp8_activations and quantized else torch.clone
        activation, x = self.options["activation"], rounded(x)
        gate = None if activation == ex.ReLU2() else self.linear(f"{module}.gate_proj", x)
        inner = activate(activation, gate, self.linear(f"{module}.up_proj", x))
        return self.linear(f"{module}.down_proj", rounded(inner))

    def route(self, x):
        logits = self.linear("gate", x.to(self.generator.device, torch.float64))
        return choose(self.options["routing"], logits, self.tensors.get("gate.e_score_correction_bias", 0))

    def experts(self, x, ids, weights):
        x, latent = x.to(self.generator.device, torch.float64), self.options.get("latent_size")
        x = self.linear("routed_expert_down_proj", x) if latent else x
        y = torch.zeros_like(x)
        for expert in set(ids.flatten().tolist()) & set(range(self.options["num_experts"])):
            rows, slots = torch.where(ids == expert)
            weight = weights[rows, slots, None].double()
            before, after = (weight, 1) if self.options["routing"].weight_on_input else (1, weight)
            y.index_add_(0, rows, after * self.mlp(f"experts.{expert}", before * x[rows]))
        if eps := self.options.get("latent_norm_eps"):
            y = (
                y
                * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
                * self.tensors["routed_expert_norm.weight"]
            )
        return self.linear("routed_expert_up_proj", y) if latent else y

    def __call__(self, x, routing=None):
        x = x.to(self.generator.device, torch.float64)
        y = self.experts(x, *(routing or self.route(x)))
        if not self.options.get("shared_size"):
            return y
        gate = self.linear("shared_expert_gate", x).sigmoid() if self.options.get("shared_gate") else 1
        return y + gate * self.mlp("shared_experts", x)


def probe_tensors(experts, size=128, logits=None):
    """For the input (1, 0, ...), expert e gives (e + 1) * silu(1) in element 0, and the router `logits`."""
    router, gate_up = torch.zeros(experts, size), torch.zeros(experts, 2 * size, size)
    down = torch.zeros(experts, size, size)
    gate_up[:, 0, 0] = gate_up[:, size, 0] = 1
    down[:, 0, 0] = torch.arange(1, experts + 1)
    if logits is not None:
        router[:, 0] = torch.as_tensor(logits)
    return {"gate.weight": router, "experts.gate_up_proj": gate_up, "experts.down_proj": down}


def probe_input(tokens, device, size=128):
    return torch.eye(1, size, device=device).repeat(tokens, 1)
