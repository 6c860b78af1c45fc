"""DeepSeek V3.2 and V4: <invoke name="f"><parameter name="x" string="true">value</parameter></invoke>.

A token of its own, DSML, begins the name of each tag.
"""

from expertly.text.dialects.tagged import Invoked, Key, read_word
from expertly.text.messages import Message, results_in_order
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

DSML = "\uff5cDSML\uff5c"


class Dsml(Invoked):
    other_markers = (DSML,)
    begin_call = f'<{DSML}invoke name="'
    begin_key, key_ends, end_value = f'<{DSML}parameter name="', ('"',), f"</{DSML}parameter>"

    def read_key(self, scanner: Scanner) -> Steps[Key | None]:
        if not (name := (yield from read_word(scanner, self.begin_key, *self.key_ends))):
            return None
        is_string = yield from read_word(scanner, 'string="', '">')
        return Key(name, is_string == "true") if is_string in ("true", "false") else None

    def key_end_grammar(self, rules: Rules) -> str:
        return '/" string="(true|false)">/'

    def adapt(self, messages: list[Message]) -> list[Message]:
        return results_in_order(messages)


class DeepSeekV32(Dsml):
    name = "deepseek-v3.2"
    signs = (DSML, "function_calls>")
    openers = (f"<{DSML}function_calls>",)
    call_ends = (f"</{DSML}invoke>", f"</{DSML}function_calls>")


class DeepSeekV4(Dsml):
    name = "deepseek-v4"
    signs = (DSML, "tool_calls>")
    openers = (f"<{DSML}tool_calls>",)
    call_ends = (f"</{DSML}invoke>", f"</{DSML}tool_calls>")
