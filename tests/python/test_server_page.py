"""The page at /, in headless Chromium."""

import re
import shutil

from playwright.sync_api import expect, sync_playwright
from server_chats import replying, serving_chat

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>é</b>\n  &amp;"
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def test_the_page_chats_and_shows_the_load_behind_a_key(device):
    expect.set_options(timeout=60_000)
    with serving_chat(device, api_key="key") as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[LOOPBACK_ONLY]
        ).new_page()
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        expect(page.locator("#cache output")).to_have_text("0%")

        with replying(server, f"<think>Hm.</think>{MARKUP}", "Again.") as prompts:
            for message, answer in (("Hi", "&amp;"), ("More", "Again.")):
                page.get_by_label("Message").fill(message)
                page.keyboard.press("Enter")
                expect(page.locator(".answer").last).to_contain_text(answer)
                expect(page.locator("#send")).to_have_text("Send")
        assert page.locator("#log p").all_text_contents() == ["Hi", "Hm.", MARKUP, "More", "", "Again."]
        assert page.locator("#log p *").count() == 0
        assert prompts[1] == f"{prompts[0]}{MARKUP}<|end|>[user]More<|end|>[assistant]"

        expect(page.locator("#between output")).to_have_text(re.compile(r"\d ms"))
        expect(page.locator("#experts small")).to_have_text(re.compile("The busiest has [1-8]"))
        page.locator("canvas").hover(position={"x": 1, "y": 1})
        expect(page.locator("#experts small")).to_contain_text("Layer 0, expert 0")
        assert (errors, {url.startswith(server.url) for url in fetched}) == ([], {True})
