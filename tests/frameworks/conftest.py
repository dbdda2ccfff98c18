"""Each file here runs in an environment of its own, by `make test-frameworks`. Ranks are forked from pytest."""

import os
import sys
import tempfile

from truezero.compat import alias

# Before the frameworks load, as under `truezero run`: they decide on import whether DeepSpeed exists.
sys.path.insert(0, str(alias.SITE))

_caches = tempfile.TemporaryDirectory()
os.environ.update(HF_HOME=_caches.name, MODELSCOPE_CACHE=_caches.name)
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
os.environ.update(AXOLOTL_DO_NOT_TRACK="1")
