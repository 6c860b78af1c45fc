"""vLLM's /inference/v1/generate, from which TRL reads each token's candidates."""

import secrets
from typing import Annotated, Literal

from pydantic import Field

from expertly.outputs import Piece
from expertly.server.body import Body
from expertly.server.exchange import Exchange, by_completion
from expertly.server.fields import TokenIds
from expertly.server.model import Model
from expertly.server.vllm_fields import CacheSalt, VllmSampling
from expertly.server.wire import Json, event


class _Sampling(VllmSampling):
    HINTS = ("detokenize",)

    max_tokens: int | None = None
    logprobs: int | None = None
    output_kind: Literal[0, 1, 2] = 2  # of vLLM's inner results; `stream` decides the reply's form


class _Request(Body):
    HINTS = ("priority",)

    model: str = ""
    token_ids: TokenIds
    sampling_params: _Sampling = Field(default_factory=_Sampling)
    request_id: Annotated[str, Field(min_length=1, max_length=256)] = Field(
        default_factory=lambda: secrets.token_hex(12)
    )
    stream: bool = False
    cache_salt: CacheSalt | None = None


class TokenGenerate(Exchange):
    def __init__(self, model: Model, given: object) -> None:
        self._model, body = model, _Request.parse(given)
        model.require_name(body.model)
        asked = body.sampling_params
        scored = asked.logprobs is not None
        # Without a cut, the candidates would be the whole vocabulary.
        cuts = (asked.top_k or 0) > 0 or asked.top_p not in (None, 1) or bool(asked.min_p)
        arguments = asked.sampling() | asked.constraint_arguments()
        arguments |= {"cache_salt": body.cache_salt or asked.cache_salt, "max_tokens": asked.max_tokens}
        params = model.sampling(
            **arguments, logprobs=asked.logprobs, return_ranks=scored, return_candidates=scored and cuts
        )
        self.prompts, self.params = [body.token_ids], [params]
        self.names, self.streamed = [(body.request_id,)], body.stream

    def whole(self, pieces: list[Piece]) -> Json:
        return {"request_id": self.names[0][0], "choices": map(self._choice, by_completion(pieces))}

    def events(self, pieces: list[Piece]) -> str:
        chunk = self.whole(pieces)
        return event(chunk | {"choices": list(chunk["choices"])})

    def _choice(self, pieces: list[Piece]) -> Json:
        params, drawn = self.params[0], [piece for piece in pieces if piece.token_id is not None]
        masks = [piece.candidates.tolist() for piece in drawn if piece.candidates is not None]
        choice: Json = {
            "index": pieces[-1].choice,
            "token_ids": [piece.token_id for piece in drawn],
            "finish_reason": pieces[-1].finish_reason,
            "logprobs": None if params.logprobs is None else {"content": list(map(_scores, drawn))},
            "sampling_mask": masks if params.return_candidates else None,
        }
        if pieces[-1].finish_reason:
            completion = self.results[0].outputs[pieces[-1].choice]
            choice["weight_versions"] = self._model.spans(completion.weight_versions)
        return choice


def _scores(piece: Piece) -> Json:
    """The drawn token leads its list, and the likeliest others follow."""
    own = _entry(piece.token_id, piece.logprob, piece.rank)
    ranked = enumerate((piece.top_logprobs or {}).items(), 1)
    others = [_entry(token, logprob, rank) for rank, (token, logprob) in ranked if token != piece.token_id]
    return own | {"top_logprobs": [own, *others]}


def _entry(token: int | None, logprob: float | None, rank: int | None) -> Json:
    """Clients of vLLM before 0.32 read `token`, and later ones `token_id`."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob, "rank": rank}
