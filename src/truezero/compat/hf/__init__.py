"""Adapters for accelerate, transformers and trl. `compat/on_import.py` applies them."""
