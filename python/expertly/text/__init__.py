"""Text to token ids and back: tokenizers, chat templates, streaming, and the parsing of replies."""

from .chat import Chat, Turn
from .reply import Reply, ReplyParser, ToolCall
from .stream import TextStream
from .tokenizer import Tokenizer, load_tokenizer

__all__ = ["Chat", "Reply", "ReplyParser", "TextStream", "Tokenizer", "ToolCall", "Turn", "load_tokenizer"]
