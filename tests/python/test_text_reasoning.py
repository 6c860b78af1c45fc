"""Stop strings pass over reasoning, and a budget ends it."""

import numpy as np
import pytest
from grammar_walks import allowed, fits
from tiny_chats import FAMILIES, REPLIES, parse, tool, write_chat, xtml

from expertly.errors import Error
from expertly.text import Chat, Constraint, JsonGrammar, TextStream

ASK = [{"role": "user", "content": "a"}]
OPEN = {"template_variables": {"opening": "<think>"}}
THOUGHT = "Restate.\nQuestion: x"
ANALYSIS = "<|channel|>analysis<|message|>"
FORMS = {
    "hermes": "<think>{}</think>\n\n{}",
    "harmony": ANALYSIS + "{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    "kimi-k3": xtml("{}(/think)(response){}"),
}


def run(tokenizer, turn, text, stop, keep):
    stream = TextStream(tokenizer, turn.prompt_ids, stop, keep=keep, reasoning=turn.reasoning)
    pieces = [stream.push(token) for token in tokenizer.encode(text, False) if not stream.stopped]
    assert "".join([*pieces, stream.flush()]) == stream.text
    return stream


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize(
    ("stop", "answer"), [("Question:", "Four.\n"), ("\n", "Four."), ("<", "Four.\nQuestion: y")]
)
def test_stops_bound_the_answer(tmp_path, name, markers, stop, answer):
    tokenizer = write_chat(tmp_path, name, markers)
    chat = Chat(tokenizer)
    turn, text = chat.turn(ASK), FORMS[name].format(THOUGHT, "Four.\nQuestion: y<z")
    stream = run(tokenizer, turn, text, [stop], chat.keep_token_ids)
    reply = parse(turn, stream.text)
    assert (reply.reasoning, reply.content, stream.stop_string) == (THOUGHT, answer, stop)
    unmarked = run(tokenizer, turn, text, [stop], ())
    assert unmarked.text == tokenizer.decode(tokenizer.encode(stream.text, False))


@pytest.mark.parametrize(("text", "kept"), [("<the end", ""), ("\n<t", "\n"), ("a<think>b", "a"), ("<", "<")])
def test_a_reply_that_does_not_reason(tmp_path, text, kept):
    tokenizer = write_chat(tmp_path, "hermes", markers=False)
    assert run(tokenizer, Chat(tokenizer).turn(ASK), text, ["<t"], ()).text == kept


def test_a_prompt_says_whether_its_reply_reasons(tmp_path):
    chat = Chat(write_chat(tmp_path, "hermes"))
    assert chat.reasoning(chat.prompt(ASK, opening="<think></think>")) is None
    assert chat.reasoning(chat.prompt(ASK, opening="<think>")).parser().push("a").reasoning == "a"


def ramble(tokenizer, turn, budget, lead="", inner=None, steps=40):
    """A model that says `lead`, and then x whenever it may."""
    matcher, tokens, promised = turn.reasoning.budget(budget, 600, inner), [], 0
    for step, wanted in enumerate([*tokenizer.encode(lead, False), *b"x" * steps]):
        choices = allowed(matcher)
        assert step + matcher.free_tokens >= min(promised, 2**31 - 1)
        promised = step + matcher.free_tokens
        assert promised == step or len(choices) >= 600
        tokens.append(wanted if wanted in choices else int(choices[-1]))
        if tokens[-1] == tokenizer.eos_token_id:
            return parse(turn, tokenizer.decode(tokens[:-1], False))
        matcher.accept(tokens[-1])
    return parse(turn, tokenizer.decode(tokens, False))


@pytest.mark.parametrize("name", REPLIES)
@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_reasoning(tmp_path, name, markers, budget):
    tokenizer = write_chat(tmp_path, name, markers)
    lead = {"harmony": ANALYSIS, "kimi-k3": "", "gemma-4": "<|channel>thought"}.get(name, "<think>")
    reply = ramble(tokenizer, Chat(tokenizer).turn(ASK), budget, lead, steps=70)
    assert (reply.reasoning, set(reply.content)) == ("x" * budget, {"x"})


def test_a_budget_leaves_answers_and_calls_alone(tmp_path):
    tokenizer = write_chat(tmp_path, "hermes")
    chat = Chat(tokenizer)
    assert ramble(tokenizer, chat.turn(ASK), 2).content == "x" * 40
    assert ramble(tokenizer, chat.turn(ASK, **OPEN), 2, "a</think>").content == "x" * 40
    call = FAMILIES["hermes"].reply.partition("Well.")[2]
    reply = ramble(tokenizer, chat.turn(ASK, tools=[tool("add")], **OPEN), 40, call, steps=0)
    assert [call.name for call in reply.tool_calls] == ["add", "say"]


@pytest.mark.parametrize("name", FORMS)
def test_a_budget_under_a_grammar(tmp_path, name):
    """It waits for the end of a character, as the grammar demands."""
    tokenizer = write_chat(tmp_path, name)
    turn = Chat(tokenizer).turn(ASK, constraint=Constraint(choice=["yes"]))
    inner = turn.matcher(JsonGrammar(tokenizer, 600, [tokenizer.eos_token_id]))
    reply = ramble(tokenizer, turn, 2, FORMS[name].partition("{}")[0] + "aé", inner, steps=60)
    assert (reply.reasoning, reply.content) == ("aé", "yes")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_allows_a_newline_before_the_reasoning(tmp_path, choice):
    tokenizer = write_chat(tmp_path, "glm")
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f", strict=True)], tool_choice=choice)
    ids = [*tokenizer.encode("\n<think>Hm.</think>\n\n\n<tool_call>f</tool_call>"), tokenizer.eos_token_id]
    assert fits(turn.matcher(JsonGrammar(tokenizer, 600, ids[-1:])), ids)


def test_a_negative_budget(tmp_path):
    with pytest.raises(Error, match="is -1"):
        Chat(write_chat(tmp_path, "hermes")).turn(ASK).reasoning.budget(np.int64(-1), 600)
