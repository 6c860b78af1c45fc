"""Text to token ids and back: tokenizers, chat templates and streaming."""

from .stream import TextStream
from .tokenizer import Tokenizer, load_tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer"]
