"""The driver's end of the first rank's connection. The tests play the rank, through multiprocessing."""

import contextvars
import fcntl
import os
import select
import struct
import termios
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import Pipe

import pytest
from engine_support import engine, sampled
from server_support import until
from test_process import python

import expertly as ex
from expertly import _core

PROMPTS, PARAMS = [[1], [2]], sampled(12)


@pytest.fixture(scope="module")
def recorded():
    """The packed report of each step of two requests, and the tokens of each."""
    llm, reports = engine("cpu"), []
    for request in llm._admission.requests(PROMPTS, PARAMS):
        llm._native.submit(request.result.prompt_token_ids, request.params)
    while len(reports) < PARAMS.max_tokens:
        if (report := llm._native.step()).requests:
            reports.append(report.pack())
    return reports, [result.outputs[0].token_ids for result in llm.generate(PROMPTS, PARAMS)]


class Driver:
    """Each request has an inbox and a shortcut to it."""

    def __init__(self, threads):
        self.rank, own = Pipe()
        self.line, self.events, self.threads = _core.Line(own.fileno()), _core.EventReader(), threads
        self.inboxes = [_core.Inbox(1) for _ in PROMPTS]
        for request, inbox in enumerate(self.inboxes):
            self.events.open_shortcut(request, _core.Shortcut(0, 0, None, inbox, None))

    def relay(self):
        return self.threads.submit(self.line.wait, self.events)

    def wait_for(self, request):
        inbox = self.inboxes[request]
        until(lambda: self.line.wait_for(inbox, 60) or inbox)
        return [piece.token_id for piece in inbox]


@pytest.fixture
def driver():
    with ThreadPoolExecutor(3) as threads:
        yield (driver := Driver(threads))
        driver.line.nudge()
        driver.rank.close()


def test_messages_of_any_size_arrive_in_order_and_before_the_end(driver):
    sizes = [0, 1, (1 << 16) - 5, (1 << 16) - 4, 1 << 16, 5, 3_000_000, 7]
    messages = [os.urandom(size - 1) + b"." if size else b"" for size in sizes]
    sender = driver.threads.submit(lambda: [*map(driver.rank.send_bytes, messages), driver.rank.close()])
    assert [driver.line.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        driver.line.receive()
    sender.result(60)  # or the fixture might close the connection too


@pytest.mark.parametrize("header", [struct.pack("!i", 3), struct.pack("!iQ", -1, 3)], ids=["short", "long"])
def test_a_message_may_come_a_byte_at_a_time(driver, header):
    received = driver.threads.submit(driver.line.receive)
    for byte in header + b"ab.":
        assert not received.done()
        os.write(driver.rank.fileno(), bytes([byte]))
        until(lambda: struct.unpack("i", fcntl.ioctl(driver.rank, termios.TIOCOUTQ, bytes(4))) == (0,))
    assert received.result(60) == b"ab."


def test_a_damaged_report_is_an_error_for_the_receiver(driver, recorded):
    driver.rank.send_bytes(recorded[0][1][40:])
    with pytest.raises(ex.Error):
        driver.line.receive()


def test_reports_wait_for_a_loop_that_is_busy(driver, recorded):
    for message in (*recorded[0][1:4], b"."):
        driver.rank.send_bytes(message)
    assert driver.line.receive() == b"."
    assert driver.line.stats.steps == _core.Report.unpack(recorded[0][3]).stats.steps
    driver.line.wait_for(driver.inboxes[0], 600)  # which returns at once
    driver.line.wait(driver.events)
    assert driver.line.take_report().requests == [0, 1] * 3
    assert not any(driver.inboxes)


def test_ordinary_tokens_reach_their_readers_while_the_loop_waits(driver, recorded):
    (reports, tokens), loop = recorded, driver.relay()
    for step in range(1, len(reports) - 1):
        readers = [driver.threads.submit(driver.wait_for, request) for request in (0, 1)]
        driver.rank.send_bytes(reports[step])
        assert [reader.result(60) for reader in readers] == [[own[step]] for own in tokens]
    assert not loop.done()
    driver.rank.send_bytes(reports[-1])
    loop.result(60)
    assert driver.line.take_report().ended == [0, 1]


def test_a_reader_that_reads_the_socket_times_out_and_can_wait_again(driver, recorded) -> None:
    (reports, tokens), inbox, _loop = recorded, driver.inboxes[0], driver.relay()
    for step in (1, 2, 3):  # from the second on, the reader sleeps on the socket
        reader = driver.threads.submit(driver.line.wait_for, inbox, 600)
        wait([reader], timeout=0.05)
        assert step == 1 or not reader.done()
        driver.rank.send_bytes(reports[step])
        reader.result(60)
        assert driver.wait_for(0) == [tokens[0][step]]
        for seconds in (0.01, 0):
            driver.threads.submit(driver.line.wait_for, inbox, seconds).result(20)


def test_no_token_overtakes_one_that_needs_the_loop(driver, recorded):
    reports, tokens = recorded
    driver.events.close_shortcut(1)
    for report in reports[1:3]:
        driver.rank.send_bytes(report)
    driver.line.wait(driver.events)
    assert [piece.token_id for piece in driver.inboxes[0]] == tokens[0][1:2]
    assert driver.line.take_report().requests == [1, 0, 1]


def test_a_bell_rings_for_relayed_tokens_and_ends_the_wait_if_nobody_answers(driver, recorded):
    (reports, tokens), bell, inbox = recorded, _core.Bell(), _core.AsyncInbox(1, loop=driver)
    driver.events.open_shortcut(1, _core.Shortcut(0, 0, None, inbox, None))
    bell.watch(inbox)
    driver.line.attach(bell)
    loop, woken = driver.relay(), []
    for step in range(1, 7):
        inbox.add_done_callback(woken.append, context=contextvars.Context())
        assert not select.select([bell], [], [], 0)[0]
        driver.rank.send_bytes(reports[step])
        assert select.select([bell], [], [], 60)[0] and not woken
        bell.answer(step)
        assert woken.pop() == step
        assert [piece.token_id for piece in inbox.take_all()] == [tokens[1][step]]
    assert not loop.done()
    for report in reports[1:-1]:
        driver.rank.send_bytes(report)
    loop.result(60)


def test_a_nudge_ends_the_wait_that_is_under_way_or_else_the_next(driver, recorded):
    driver.line.nudge()
    driver.line.wait(None)
    loop = driver.relay()
    driver.rank.send_bytes(recorded[0][1])
    assert driver.wait_for(0) and not loop.done()
    driver.line.nudge()
    loop.result(60)


EXIT = """
import sys, threading, time
from multiprocessing import Pipe
from expertly import _core

class Last:
    def __del__(self, sleep=time.sleep):
        self.rank.close()  # which wakes the thread, though the interpreter is exiting
        sleep(0.5)

sys.last = Last()
sys.last.rank, own = Pipe()
threading.Thread(target=_core.Line(own.fileno()).receive, daemon=True).start()
time.sleep(0.1)
"""


def test_a_thread_may_wake_while_the_interpreter_exits():
    ended = python(EXIT)
    assert (ended.returncode, ended.stderr) == (0, "")
