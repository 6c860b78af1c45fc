"""5,000 requests from 200 clients, with disconnects, bad requests, preemption and refits.

`-s` prints the figures.
"""

import asyncio
import functools
import itertools
import json
import random
from collections import Counter

import aiohttp
from engine_support import complete, engine, folder, model, sampled, text
from prometheus_client.parser import text_string_to_metric_families
from server_support import logprobs_of, parse_events, rollout, serve_command

import expertly as ex

REQUESTS, CLIENTS, BETWEEN_REFITS = 5000, 200, 250
# Prompts end a little before a page does, so most requests need another page while they run.
PROMPTS = [(*text(length - 4, length % 2), *text(4, length)) for length in (5, 9, 58, 60, 61, 63, 122, 125)]
MALFORMED = [
    b'{"prompt": [1, 2',
    b'{"prompt": [[1], [1000000]], "stream": true}',
    b'{"prompt": "a", "temperature": -1}',
    b'{"prompt": "a", "suffix": "b"}',
    b'{"prompt": "%s"}' % (b"a" * 600),
    b"[" * 5000,
]
CHATS = ["/v1/responses", "/v1/messages"]
QUESTIONS = ["Why?", "Is the ferry late? " * 3]


def chat_body(path, content, tokens):
    if path == "/v1/responses":
        return {"input": content, "max_output_tokens": tokens}
    return {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}


class Soak:
    def __init__(self, session, device):
        self.session, self.device = session, device
        self.numbers = iter(range(REQUESTS))
        self.outcomes = Counter()
        self.replies = []
        self.chats = []
        self.memory = []
        self.refits = asyncio.Queue()

    async def run(self):
        refitter = asyncio.create_task(self.refitter())
        await asyncio.gather(*(self.client() for _ in range(CLIENTS)))
        self.refits.put_nowait(None)
        await refitter

    async def client(self):
        for number in self.numbers:
            if number % BETWEEN_REFITS == BETWEEN_REFITS // 2:
                self.refits.put_nowait(number)
            choose = random.Random(number)
            kinds = [
                self.generate,
                self.completion,
                self.token_ids,
                self.chat,
                self.tokenize,
                self.disconnect,
                self.malformed,
            ]
            (kind,) = choose.choices(kinds, [14, 14, 4, 4, 1, 3, 3])
            self.outcomes[await kind(choose)] += 1

    async def generate(self, choose):
        prompt, seed, stream = choose.choice(PROMPTS), choose.randrange(4), choose.random() < 0.5
        reply = await self.post("/generate", **rollout(prompt, seed=seed, stream=stream))
        reply = reply[-1] if stream else reply
        meta = reply["meta_info"]
        self.replies.append((prompt, seed, reply["output_ids"], logprobs_of(reply), meta["weight_versions"]))
        return self.ending(meta["finish_reason"]["type"], reply["output_ids"])

    async def completion(self, choose):
        prompt, seed, stream = choose.choice(PROMPTS), choose.randrange(4), choose.random() < 0.5
        fields = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        reply = await self.post("/v1/completions", prompt=prompt, seed=seed, stream=stream, **fields)
        parts = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
        ids = [token for part in parts for token in part["token_ids"]]
        logprobs = [logprob for part in parts for logprob in part["logprobs"]["token_logprobs"]]
        self.replies.append((prompt, seed, ids, logprobs, parts[-1]["weight_versions"]))
        return self.ending(parts[-1]["finish_reason"], ids)

    async def token_ids(self, choose):
        prompt, seed, stream = choose.choice(PROMPTS), choose.randrange(4), choose.random() < 0.5
        asked = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "seed": seed}
        reply = await self.post(
            "/inference/v1/generate", token_ids=prompt, sampling_params=asked, stream=stream
        )
        parts = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
        ids = [token for part in parts for token in part["token_ids"]]
        logprobs = [entry["logprob"] for part in parts for entry in part["logprobs"]["content"]]
        self.replies.append((prompt, seed, ids, logprobs, parts[-1]["weight_versions"]))
        return self.ending(parts[-1]["finish_reason"], ids)

    async def chat(self, choose):
        """These routes tell no versions, so a reply is one token, which one set of weights made."""
        path, content, seed = choose.choice(CHATS), choose.choice(QUESTIONS), choose.randrange(4)
        fields = {"seed": seed, "stream": choose.random() < 0.5, "ignore_eos": True}
        reply = await self.post(path, **chat_body(path, content, 1), **fields)
        if path == "/v1/responses":
            reply = reply[-1]["response"] if fields["stream"] else reply
            blocks, usage = [item["content"][0] for item in reply["output"]], reply["usage"]
        elif fields["stream"]:
            blocks, usage = [event["delta"] for event in reply[2:-3]], reply[-2]["usage"]
        else:
            blocks, usage = reply["content"], reply["usage"]
        if not usage["output_tokens"]:
            return "abort"
        self.chats.append((content, seed, "".join(block["text"] for block in blocks)))
        return "chat"

    async def tokenize(self, choose):
        content = choose.choice(QUESTIONS)
        tokens = (await self.post("/tokenize", prompt=content))["tokens"]
        assert await self.post("/detokenize", tokens=tokens) == {"prompt": content}
        counted = await self.post("/v1/messages/count_tokens", **chat_body("/v1/messages", content, 1))
        assert counted["input_tokens"] > len(tokens)
        return "tokenize"

    def ending(self, reason, ids):
        assert (reason, len(ids) == 12) in (("length", True), ("abort", False))
        return reason

    async def disconnect(self, choose):
        """While it waits, or once it has its first token."""
        path = choose.choice(["/v1/completions", *CHATS])
        body = {"prompt": choose.choice(PROMPTS), "max_tokens": 300}
        body = chat_body(path, choose.choice(QUESTIONS), 300) if path in CHATS else body
        async with self.session.post(path, json=body | {"ignore_eos": True, "stream": True}) as response:
            assert response.status == 200
            if choose.random() < 0.5:
                await response.content.readline()
            response.close()
        return "disconnect"

    async def malformed(self, choose):
        path = choose.choice(["/v1/completions", *CHATS])
        async with self.session.post(path, data=choose.choice(MALFORMED)) as response:
            assert (response.status, (await response.json())["error"]["type"]) == (
                400,
                "invalid_request_error",
            )
        return "malformed"

    async def refitter(self):
        seed, modes = 0, itertools.cycle(["retract", None, "abort", "retract", "in_place"])
        while (number := await self.refits.get()) is not None:
            if mode := next(modes):
                await self.post("/pause_generation", mode=mode)
            # No fresh engine has old KV under new weights, so an in_place refit sends the same ones again.
            seed = seed if mode == "in_place" else 1 - seed
            label = f"{seed}:{number}"
            if number // BETWEEN_REFITS % 2:
                await self.post(
                    "/update_weights_from_disk", model_path=str(folder(seed)), weight_version=label
                )
            else:
                with ex.SharedBucket(8 << 20, self.device) as bucket:
                    fields = {"bucket": bucket.pack(model(seed).state_dict()), "weight_version": label}
                    await self.post("/update_weights_from_bucket", commit=True, **fields)
            await self.post("/continue_generation")
            self.memory.append((await self.metrics())["process_resident_memory_bytes"])

    async def post(self, path, **fields):
        async with self.session.post(path, json=fields) as response:
            body = await response.text()
        assert response.status == 200, body
        return parse_events(body) if fields.get("stream") else json.loads(body)

    async def metrics(self):
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples}


async def run_soak(url, device):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        soak = Soak(session, device)
        await soak.run()
        while (metrics := await soak.metrics())["expertly_running"] + metrics["expertly_waiting"]:
            await asyncio.sleep(0.01)  # for the last disconnects to be seen
        return soak, metrics


def test_soak(device):
    fresh = [engine(device, seed, cache_tokens=512) for seed in range(2)]
    options = ["--device", device, "--batch-invariant", "--enable-refit", "--cache-tokens", 24 * 64]
    with serve_command(folder(), *options, "--draft", "lookup", "--draft-tokens", 2) as (server, _):
        soak, metrics = asyncio.run(asyncio.wait_for(run_soak(server.url, device), 900))

    @functools.cache
    def expected(weights, tokens, seed):
        return complete(fresh[weights], tokens, sampled(seed=seed))

    for prompt, seed, ids, logprobs, spans in soak.replies:
        assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), len(ids)]
        for span in spans:
            start, end = span["start"], span["end"]
            answer = expected(int(span["version"][0]), (*prompt, *ids[:start]), seed)
            assert ids[start:end] == answer.token_ids[: end - start]
            assert logprobs[start:end] == answer.logprobs[: end - start]

    for content, seed, said in set(soak.chats):
        asked = [{"role": "user", "content": content}]
        assert said in [llm.chat(asked, sampled(1, seed=seed))[0].outputs[0].text for llm in fresh]

    spanning = sum(len(reply[-1]) > 1 for reply in soak.replies)
    early, late = max(soak.memory[4:10]), max(soak.memory[10:])
    preemptions = metrics["expertly_preemptions_total"]
    print(f"\n{dict(soak.outcomes)}; {spanning} replies span a refit; {preemptions:.0f} preemptions")
    print("Resident MiB after each refit:", *(f"{size / 2**20:.1f}" for size in soak.memory))
    assert 0 < metrics["expertly_accepted_tokens_total"] < metrics["expertly_drafted_tokens_total"]
    assert soak.outcomes.total() == REQUESTS
    assert soak.outcomes["length"] > REQUESTS / 2
    assert (
        min(
            soak.outcomes["abort"],
            soak.outcomes["chat"],
            spanning,
            preemptions,
            metrics["expertly_cached_tokens_total"],
        )
        > 0
    )
    assert metrics["expertly_weight_version"] == REQUESTS // BETWEEN_REFITS
    assert metrics["expertly_free_pages"] + metrics["expertly_cached_pages"] == metrics["expertly_pages"]
    assert late - early < 4 << 20  # under 2 KiB for each request between them
