"""The second process of conftest.py."""

import gc
import importlib
import os
import sys

from truezero.compat import alias


def start():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    sys.path.insert(0, str(alias.SITE))
    import deepspeed  # noqa: F401
    import transformers
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    transformers.logging.disable_progress_bar()


def call(module, function, arguments):
    test = getattr(importlib.import_module(module), function)
    gc.freeze()  # Trainer collects garbage, which in a forked rank would copy every page
    test(**arguments)
