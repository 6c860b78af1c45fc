"""`expertly doctor` passes a sound machine, and says what is wrong with another."""

import subprocess
import sys
import threading

import pytest

import expertly as ex
from expertly import doctor


def test_the_doctor_passes_a_sound_machine():
    pytest.importorskip("expertly._gloo")
    command = [sys.executable, "-m", "expertly", "doctor", "--device", "cpu", "--ranks", "2"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    passed = {line.partition("  ")[0] for line in ended.stdout.splitlines() if " ok: " in line}
    for layout in ("1 rank", "2 ranks", "2 groups"):
        assert {f"{layout}: {check}" for check in ("generation", "refit", "sleep and wake")} <= passed
    assert "all-to-all" in ended.stdout


@pytest.mark.gpu
def test_the_doctor_judges_a_card_by_the_cpu():
    findings = list(doctor.examine("cuda"))
    assert [finding.passed for finding in findings if finding.passed is not None] == [True] * 7, findings
    assert any(", sm_" in finding.text for finding in findings)


def test_the_doctor_finds_a_refit_that_is_lost_and_a_wake_that_hangs(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(ex.Refit, "load", lambda *_: None)
    monkeypatch.setattr(ex.Refit, "commit", ex.Refit.abandon)
    monkeypatch.setattr(ex.LLM, "wake", lambda _: released.wait())
    verdicts = {}
    for finding in doctor.examine("cpu"):
        verdicts[finding.name] = finding.passed, finding.text
        if finding.name == "1 rank: refit":
            monkeypatch.setattr(doctor, "PATIENCE", 0.1)
    released.set()
    assert [passed for passed, _ in verdicts.values() if passed is not None] == [True, False, False]
    assert "and may by" in verdicts["1 rank: refit"][1]
    assert "no answer" in verdicts["1 rank: sleep and wake"][1]
