"""DeepSpeed's classes, functions and attributes. `compat/modules.py` serves them under DeepSpeed's paths."""
