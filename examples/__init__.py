import logging

# Importing torchao, which transformers does, makes torch log deprecations that are not the reader's concern.
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
