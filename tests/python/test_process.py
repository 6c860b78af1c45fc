"""Forks, signals, the environment, and arrays where scalars belong."""

import ctypes
import inspect
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from engine_support import folder

import expertly as ex
from expertly import _core
from expertly.quantize import quantize_checkpoint


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)


FORK = """
import os, signal, sys, expertly as ex
def tokens(llm):
    return llm.generate([[1, 2, 3]], ex.SamplingParams(8, ignore_eos=True))[0].outputs[0].token_ids
llm = ex.LLM(sys.argv[1], "cpu", max_context=64)
expected = tokens(llm)
if (child := os.fork()) == 0:
    signal.alarm(60)
    assert tokens(llm) == tokens(ex.LLM(sys.argv[1], "cpu", max_context=64)) == expected
    assert len(os.listdir("/proc/self/task")) >= 3
    sys.exit()
assert os.waitpid(child, 0)[1] == 0 and tokens(llm) == expected
"""


def test_a_forked_child_generates_on_threads_of_its_own():
    ended = python(FORK, folder(), OMP_NUM_THREADS="3")
    assert ended.returncode == 0, ended.stderr


FORKED_SEEDS = """
import os, sys, expertly as ex
def sample():
    params = ex.SamplingParams(32, temperature=100.0, ignore_eos=True)
    print(llm.generate([[1, 2, 3]], params)[0].outputs[0].token_ids, flush=True)
llm = ex.LLM(sys.argv[1], "cpu", max_context=64)
sample()
if child := os.fork():
    os.waitpid(child, 0)
sample()
"""


def test_a_forked_child_draws_seeds_of_its_own():
    ended = python(FORKED_SEEDS, folder())
    assert len(set(ended.stdout.splitlines())) == 3, ended.stdout + ended.stderr


EXPORT = """
import os, sys
from expertly.quantize import quantize_checkpoint
model, out, number = sys.argv[1:]
quantize_checkpoint(model, out, "fp8", progress=lambda *_: os.kill(os.getpid(), int(number)))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_during_an_export_leaves_nothing(number, tmp_path):
    # A job in the background inherits these as ignored.
    restore = "import signal; signal.signal(1, signal.SIG_DFL); signal.signal(2, signal.default_int_handler)"
    ended = python(restore + EXPORT, folder(), tmp_path / "new" / "out", int(number))
    assert ended.returncode == -number, ended.stderr
    assert not any(tmp_path.iterdir())


def test_an_export_leaves_the_handlers_as_it_found_them(tmp_path):
    before = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    quantize_checkpoint(folder(), tmp_path / "new" / "out", "fp8")
    assert [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)] == before
    assert [each.name for each in tmp_path.iterdir()] == ["new"]


def test_nccl_is_told_not_to_register_graph_buffers(monkeypatch):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "")
    monkeypatch.delenv("NCCL_GRAPH_REGISTER")
    with pytest.raises(ex.Error, match="NCCL needs a GPU"):
        _core.connect_nccl(_core.Rendezvous(0, 1, print, print), "cpu")
    assert getenv(b"NCCL_GRAPH_REGISTER") == b"0"


OLD_DRIVER = """
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
int cuDriverGetVersion(int* version) { *version = 11080; return 0; }
int cuInit(unsigned flags) { return 0; }
int access(const char* path, int mode) {
  return strcmp(path, "/dev/nvidiactl") ? faccessat(AT_FDCWD, path, mode, 0) : 0;
}
"""


def test_auto_says_why_it_passes_over_a_gpu(tmp_path):
    """A stand-in for a driver that is too old. A build without CUDA sees only its device file."""
    driver = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    script = """
import sys, expertly as ex
print(ex.LLM(sys.argv[1], "cpu").device, file=sys.stderr)
print(ex.LLM(sys.argv[1]).device, file=sys.stderr)
print(ex.load_moe(sys.argv[1], 0).device, file=sys.stderr)
"""
    said = python(script, folder(), LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {driver}").stderr
    reason = r"(built without CUDA|supports CUDA 11\.8, and Expertly was built with CUDA \d+\.\d)"
    assert re.fullmatch(
        rf"cpu\n(.*RuntimeWarning: running on the CPU.*{reason}.*\n(  .*\n)?cpu\n){{2}}", said
    ), said


def layer(**changes):
    sizes = {"num_experts": 2, "hidden_size": 32, "intermediate_size": 32}
    return ex.create_moe(**sizes | {"routing": ex.Routing(1), "device": "cpu"} | changes)


TAKERS = {
    ex.create_moe: layer,
    ex.Routing: lambda **changes: layer(routing=ex.Routing(**{"top_k": 1} | changes)),
    **{
        kind: lambda kind=kind, **changes: layer(activation=kind(**changes))
        for kind in (ex.SwiGLU, ex.GeGLU, ex.SiTU)
    },
    ex.load_moe: lambda **changes: ex.load_moe(**{"model": folder(), "layer": 0, "device": "cpu"} | changes),
    ex.LLM: lambda **changes: ex.LLM(**{"model": folder(), "device": "cpu", "max_context": 64} | changes),
}


@pytest.mark.parametrize("taker", TAKERS, ids=lambda taker: taker.__name__)
def test_an_array_for_any_scalar_option_is_an_error(taker):
    for name in inspect.signature(taker).parameters:
        with pytest.raises(ex.Error):
            TAKERS[taker](**{name: np.array([1, 2])})
