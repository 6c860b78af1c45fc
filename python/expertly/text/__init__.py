"""Text to token ids and back: tokenizers, chat templates, streaming, and the parsing of replies."""

from expertly.text.chat import Chat, Turn
from expertly.text.reply import Reply, ReplyParser, ToolCall
from expertly.text.stream import TextStream
from expertly.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Chat", "Reply", "ReplyParser", "TextStream", "Tokenizer", "ToolCall", "Turn", "load_tokenizer"]
