"""Building a model in shards, and working with its whole parameters."""

from truezero.zero.gathered import GatheredParameters, register_external_parameter, unregister_external_parameter
from truezero.zero.init import Init

__all__ = ["GatheredParameters", "Init", "register_external_parameter", "unregister_external_parameter"]
