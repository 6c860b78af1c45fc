"""Writes a checkpoint in another weight format."""

from expertly.quantize.export import LayerReport, quantize_checkpoint

__all__ = ["LayerReport", "quantize_checkpoint"]
