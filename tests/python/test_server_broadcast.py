"""SGLang's routes for a trainer that broadcasts, against PyTorch's own Gloo sender."""

import pytest
import torch
from engine_support import complete, engine, model, sampled, text
from ranks_support import trainer
from server_support import logprobs_of, rollout, serving

JOIN, UPDATE = "/init_weights_update_group", "/update_weights_from_distributed"
PROMPT = text(20)


@pytest.fixture
def server(device):
    with serving(engine(device), enable_refit=True, refit_timeout=3) as client:
        yield client


def assert_serves(server, seed):
    reply = server.post("/generate", **rollout(PROMPT))
    assert logprobs_of(reply) == complete(engine(server.llm.device, seed), PROMPT, sampled()).logprobs


def test_buckets_replace_released_weights(server):
    tensors = [(name, tensor.bfloat16()) for name, tensor in model(1).state_dict().items()]
    with trainer(1, "slime-pp_0") as sender:
        server.post(JOIN, **sender.invitation)
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation")
        server.post("/pause_generation")
        for bucket in (tensors[::2], tensors[1::2]):
            server.post(UPDATE, **sender.send(dict(bucket)), weight_version="7", flush_cache=False)
        server.post("/continue_generation")
    assert_serves(server, 1)
    assert server.get("/get_weight_version") == {"weight_version": "7"}
    server.post("/destroy_weights_update_group", group_name=sender.name)
    assert "has not joined" in server.refusal(UPDATE, group_name=sender.name)


def test_a_bad_bucket_or_a_silent_trainer_changes_nothing(server):
    norm = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[160]]}
    with trainer(1) as sender:
        server.post(JOIN, **sender.invitation)
        assert "unknown tensor nothing" in server.refusal(UPDATE, **sender.send({"nothing": torch.ones(3)}))
        server.post(UPDATE, **sender.send({"model.norm.weight": model(0).model.norm.weight}))
        for change, complaint in [
            ({"dtypes": []}, "1 names, 0 dtypes"),
            ({"dtypes": ["complex64"]}, "is complex64"),
            ({"shapes": [[-1]]}, "impossible shape"),
            ({"names": [5]}, "must be printable text"),
            ({"load_format": "flattened_bucket"}, "does not support"),
        ]:
            assert complaint in server.refusal(UPDATE, **norm | change)
        assert "did not arrive" in server.refusal(UPDATE, **norm)
        assert "join a new one" in server.refusal(UPDATE, **norm)
    assert_serves(server, 0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"master_address": ""}, "address"),
        ({"master_port": 70000}, "port is 70000"),
        ({"rank_offset": 0}, "the trainer is rank 0"),
        ({"world_size": 1}, "needs 1 more"),
        ({"backend": "mpi"}, "backend is 'mpi'"),
    ],
)
def test_a_bad_invitation_is_refused_before_any_connection(server, change, complaint):
    invitation = {"master_address": "127.0.0.1", "rank_offset": 1, "world_size": 2, "backend": "gloo"}
    own_port = int(server.url.rpartition(":")[2])
    assert complaint in server.refusal(JOIN, **invitation | {"master_port": own_port} | change)
