"""The element types that a checkpoint or a bucket may hold, by PyTorch's names."""

import math
import reprlib
from typing import NamedTuple

from expertly.errors import Error


class DType(NamedTuple):
    safetensors_name: str
    itemsize: int


DTYPES = {
    "float32": DType("F32", 4),
    "float16": DType("F16", 2),
    "bfloat16": DType("BF16", 2),
    "float8_e4m3fn": DType("F8_E4M3", 1),
    "float8_e8m0fnu": DType("F8_E8M0", 1),
    "uint8": DType("U8", 1),
    "int8": DType("I8", 1),
    "int32": DType("I32", 4),
    "int64": DType("I64", 8),
}


def tensor_bytes(name: str, dtype: str, shape: object) -> int:
    """The size of a tensor that a sender describes, if there can be such a tensor."""
    if dtype not in DTYPES:
        raise Error(f"tensor {name} is {dtype}, and must be one of {', '.join(DTYPES)}")
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= 8
        and all(type(size) is int and 0 <= size < 2**31 for size in shape)
    ):
        raise Error(f"tensor {name} has the impossible shape {reprlib.repr(shape)}")
    return int(math.prod(shape)) * DTYPES[dtype].itemsize
