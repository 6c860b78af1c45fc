"""A fast inference engine for Mixture-of-Experts language models.

The public interface is what `__all__` names here and in `expertly.quantize`, and importing
`expertly.transformers`. Every other module, and every name with a leading underscore, may change.
"""

from expertly.async_llm import AsyncLLM, AsyncStream
from expertly.errors import Error
from expertly.llm import LLM
from expertly.moe import MoE, create_moe, load_moe
from expertly.options import GeGLU, ReLU2, Routing, SiTU, SwiGLU
from expertly.outputs import Completion, Piece, Result, Trace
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
]
