"""Checkpoints keyed by parameter name: saving, loading on any layout, reading DeepSpeed's, and exporting."""
