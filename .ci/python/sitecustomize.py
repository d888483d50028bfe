"""CI starts some hundred processes that import torch. The garbage collector would take a third of each."""

import atexit
import gc
import os

gc.set_threshold(50_000)
if not os.environ.get("LANEWISE_COLLECT_AT_EXIT"):
    atexit.register(gc.freeze)
