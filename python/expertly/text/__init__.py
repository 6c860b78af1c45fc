"""Text to token ids and back: tokenizers, chat templates, streaming, and the parsing of replies."""

from expertly.text.chat import Chat, Turn
from expertly.text.constraint import Constraint
from expertly.text.grammar import JsonGrammar, Matcher
from expertly.text.length import ContextOverflow
from expertly.text.reasoning import Reasoning
from expertly.text.reply import Reply, ReplyParser, ToolCall
from expertly.text.stream import TextStream
from expertly.text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Chat",
    "Constraint",
    "ContextOverflow",
    "JsonGrammar",
    "Matcher",
    "Reasoning",
    "Reply",
    "ReplyParser",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "Turn",
    "load_tokenizer",
]
