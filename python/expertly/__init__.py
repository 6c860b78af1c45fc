"""A fast inference engine for Mixture-of-Experts language models.

The public interface is what `__all__` names here, in `expertly.quantize` and in `expertly.trl`, and importing
`expertly.transformers` or `expertly.verl`. Every other module, and every name with a leading underscore, may
change.
"""

from expertly.async_llm import AsyncLLM, AsyncStream
from expertly.errors import DeviceError, Error
from expertly.llm import LLM
from expertly.moe import MoE, create_moe, load_moe
from expertly.options import GeGLU, ReLU2, Routing, SiTU, SwiGLU
from expertly.outputs import Completion, Piece, Result, Trace
from expertly.policy import policy_tensors
from expertly.ranks.connect import Collective, connect_ranks
from expertly.refit import Refit
from expertly.sampling import SamplingParams
from expertly.shared import SharedBucket

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStream",
    "Collective",
    "Completion",
    "DeviceError",
    "Error",
    "GeGLU",
    "MoE",
    "Piece",
    "ReLU2",
    "Refit",
    "Result",
    "Routing",
    "SamplingParams",
    "SharedBucket",
    "SiTU",
    "SwiGLU",
    "Trace",
    "connect_ranks",
    "create_moe",
    "load_moe",
    "policy_tensors",
]
