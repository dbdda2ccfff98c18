"""ZeRO training for PyTorch with the numbers of one plain process."""
