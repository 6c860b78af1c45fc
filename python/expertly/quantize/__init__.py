"""Writes a checkpoint in another weight format."""

from expertly.quantize.export import LayerError, quantize_checkpoint

__all__ = ["LayerError", "quantize_checkpoint"]
