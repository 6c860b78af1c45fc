"""vLLM's routes to the tokenizer."""

from expertly.server.body import Body, refuse
from expertly.server.chat_request import TemplateFields
from expertly.server.fields import TokenIds
from expertly.server.model import Model
from expertly.server.wire import Json


class TokenizeRequest(TemplateFields):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str = ""
    tokens: TokenIds


def tokenize(model: Model, body: object) -> Json:
    request = TokenizeRequest.parse(body)
    model.require_name(request.model)
    if (request.prompt is None) == (request.messages is None):
        refuse("prompt", "or messages is required, and not both")
    if request.prompt is not None:
        tokens = model.tokenizer.encode(request.prompt, request.add_special_tokens is not False)
    elif request.add_special_tokens:
        refuse("add_special_tokens", "cannot be true with messages, whose template writes its own")
    else:
        tokens = request.translated(model).turn(model).prompt_ids
    return {
        "count": len(tokens),
        "max_model_len": model.llm.max_context,
        "tokens": tokens,
        "token_strs": list(map(model.token_text, tokens)) if request.return_token_strs else None,
    }


def detokenize(model: Model, body: object) -> Json:
    request = DetokenizeRequest.parse(body)
    model.require_name(request.model)
    model.require_tokens("tokens", request.tokens)
    return {"prompt": model.tokenizer.decode(request.tokens, skip_special_tokens=False)}


def tokenizer_info(model: Model) -> Json:
    tokenizer = model.tokenizer
    return {
        **tokenizer.named_tokens,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": tokenizer.chat_templates.get("default"),
        "model_max_length": model.llm.max_context,
    }
