"""What the hardware allows. bench/README.md says how it was measured."""

from expertly import _core

READ_BYTES_PER_S = {"H100": 3.11e12, "H200": 4.5e12}


def card(device: str) -> str:
    """As in the first column of peers.tsv."""
    return "CPU" if device == "cpu" else _core.hardware(device).removeprefix("NVIDIA ").split()[0]
