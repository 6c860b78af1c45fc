"""The tokenizer's routes, and the libraries that are built on OpenAI's."""

import pytest
from engine_support import engine, sampled
from server_support import ASK, NAME, saying, serving
from tiny_tokenizers import EOS, TURN

import expertly as ex


@pytest.fixture(scope="module")
def server(device):
    with serving(engine(device)) as client:
        yield client


def test_the_tokenizers_routes(server):
    reply = server.post("/tokenize", prompt="a<|turn|>", return_token_strs=True)
    assert reply == {"count": 2, "max_model_len": 512, "tokens": [97, TURN], "token_strs": ["a", "<|turn|>"]}
    assert server.post("/detokenize", tokens=[97, TURN]) == {"prompt": "a<|turn|>"}
    assert server.post("/tokenize", messages=ASK)["tokens"] == server.llm.chat_prompt(ASK)
    assert server.post("/tokenize", prompt="a" * 600_000)["tokens"] == [97] * 600_000  # past the context
    assert "not both" in server.refusal("/tokenize", prompt="a", messages=ASK)
    assert "tokens has -1" in server.refusal("/detokenize", tokens=[1, -1])
    assert server.get("/version") == {"version": ex.__version__}


def test_langchain_knows_an_overflow(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    for responses in (False, True):
        chat = ChatOpenAI(model=NAME, base_url=f"{server.url}/v1", api_key="key", use_responses_api=responses)
        with saying([*b"Yes.", EOS]):
            assert chat.invoke("Hi").text == "Yes."
        with pytest.raises(ContextOverflowError):
            chat.invoke("a" * 600)


def test_lm_eval_scores_and_generates_with_the_remote_tokenizer(server, device):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    url = f"{server.url}/v1/completions"
    model = LocalCompletionsAPI(base_url=url, model=NAME, tokenizer_backend="remote", max_length=512)
    assert model.eot_token_id == EOS
    ((score, _),) = model.loglikelihood([Instance("loglikelihood", {}, ("The sky is", " blue"), 0)])
    (offline,) = engine(device).generate("The sky is blue", sampled(0, prompt_logprobs=0))
    assert score == sum(offline.prompt_logprobs[-5:])
    with saying([*b"blue. And", EOS]):
        asked = Instance("generate_until", {}, ("The sky is ", {"until": ["."]}), 0)
        assert model.generate_until([asked]) == ["blue"]
    templated = model.tokenizer.apply_chat_template(ASK, bos_token=model.tokenizer.bos_token)
    assert model.tokenizer.encode(templated) == server.llm.chat_prompt(ASK)
