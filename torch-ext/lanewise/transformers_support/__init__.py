"""Lanewise inside transformers, which is imported only when these are called."""

from .attention import attend
from .masks import make_mask


def register_transformers() -> None:
    """Makes "lanewise" an attention implementation, for `from_pretrained` and `set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("lanewise", attend)
    AttentionMaskInterface.register("lanewise", make_mask)
