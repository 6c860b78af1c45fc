"""Drafts by lookup on a real model: python bench/lookup.py [MODEL] [DEVICE] [QUANTIZE]

Each task runs with no drafts, with the engine's own choice, and with a fixed number. Under batch_invariant
they give the same tokens, so the times compare. A time is the best of a few, from first token to last.
"""

import sys
import time

import expertly as ex

REPEATS = 2
CODE = '''def total_by_customer(orders):
    """Adds up the paid orders of each customer."""
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        name = order["customer"]
        totals[name] = totals.get(name, 0) + order["price"] * order["quantity"]
    return totals


def best_customers(orders, count):
    """The customers who spent most, with the best first."""
    totals = total_by_customer(orders)
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [name for name, total in ranked[:count]]


def unpaid_orders(orders):
    """The orders that still wait for their payment."""
    return [order for order in orders if order["status"] != "paid"]
'''
REPORT = """The island's ferry has run twice a day since 1962, and carries about 400 people in summer and 60
in winter. Last year it missed 31 crossings, 22 of them because of faults in its engine, which is older than
most of the crew. The council has three choices. It can replace the engine, which would cost 1.2 million and
take the ferry out of service for four months. It can buy a second-hand electric ferry for 3.5 million,
which would halve the running costs but needs a charger at each pier. Or it can pay a private firm to run
the route, in which case fares would probably rise by a third. Shopkeepers fear any long break in the
service, while the school says that late crossings cost its pupils nine days of lessons last year. The
council will vote in March."""
TASKS = {
    "code edit": (
        f'```python\n{CODE}```\n\nIn the code above, replace the string "paid" with "settled" everywhere. '
        "Output all three functions.",
        ex.SamplingParams(256),
    ),
    "summary": (f"Summarise this report.\n\n{REPORT}", ex.SamplingParams(128)),
    "group of 8": (
        "A ferry carries 48 cars on each crossing, and crosses 6 times a day. Each car pays $15. How much "
        "does the ferry take in a week? Think step by step.",
        ex.SamplingParams(192, temperature=1.0, seed=0, n=8),
    ),
}
DRAFTS = {"none": {}, "chosen": {"draft": "lookup"}, "4": {"draft": "lookup", "draft_tokens": 4}}


def decode(llm: ex.LLM, prompt: list[int], params: ex.SamplingParams) -> tuple[float, list[int | None]]:
    pieces = llm.stream([prompt], params)
    next(pieces)
    start = time.perf_counter()
    rest = list(pieces)
    return time.perf_counter() - start, [piece.token_id for piece in sorted(rest, key=lambda p: p.choice)]


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct", device: str = "cpu", quantize: str | None = None
) -> None:
    plain = {}
    print(f"{'task':12}{'drafts':8}{'tokens':>7}{'tokens/s':>10}{'gain':>6}{'drafted':>9}{'accepted':>10}")
    for label, options in DRAFTS.items():
        llm = ex.LLM(
            model, device, quantize, max_context=2048, batch_invariant=True, progress=False, **options
        )
        for task, (question, params) in TASKS.items():
            prompt, before = llm.chat_prompt([{"role": "user", "content": question}]), llm.stats()
            seconds, tokens = min(decode(llm, prompt, params) for _ in range(REPEATS))
            plain_seconds, plain_tokens = plain.setdefault(task, (seconds, tokens))
            assert tokens == plain_tokens, "drafts changed a token"
            drafted = (llm.stats().drafted_tokens - before.drafted_tokens) // REPEATS
            accepted = (llm.stats().accepted_tokens - before.accepted_tokens) // REPEATS
            print(
                f"{task:12}{label:8}{len(tokens):7}{len(tokens) / seconds:10.1f}"
                f"{plain_seconds / seconds:6.2f}{drafted:9}{accepted:10}",
                flush=True,
            )
        del llm


if __name__ == "__main__":
    main(*sys.argv[1:])
