"""Decoder layers on the fused ops, in a decode step of ours. Any other call runs the layer's own code.

A layer is two norms, a token mixer and an MLP. It is recognized by its structure, and then by running it.
"""

from .layer import form_of_layer, is_decoder_layer, run_decoder_layer

__all__ = ["form_of_layer", "is_decoder_layer", "run_decoder_layer"]
