"""MiniMax-M2: in <minimax:tool_call>, <invoke name="f"><parameter name="x">value</parameter></invoke>."""

from expertly.text.dialects.tagged import Invoked

SECTION, END_SECTION = "<minimax:tool_call>", "</minimax:tool_call>"


class MiniMax(Invoked):
    name = "minimax-m2"
    signs = openers = (SECTION,)
    other_markers = (END_SECTION,)
    begin_call, call_ends = '<invoke name="', ("</invoke>", END_SECTION)
    begin_key, key_ends, end_value = '<parameter name="', ('">',), "</parameter>"
