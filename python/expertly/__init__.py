"""A fast inference engine for Mixture-of-Experts language models."""

from expertly.errors import Error
from expertly.llm import LLM
from expertly.moe import MoE, create_moe, load_moe
from expertly.options import GeGLU, ReLU2, Routing, SamplingParams, SiTU, SwiGLU
from expertly.outputs import Completion, Piece, Result
from expertly.refit import Refit
from expertly.shared import SharedBucket

__version__ = "0.1.0"

__all__ = [
    "LLM",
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
    "create_moe",
    "load_moe",
]
