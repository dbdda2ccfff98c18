"""`remove_padding` and `share_prefixes`: the blocks compute one row that holds each needed token once.

setup.py      installs all this, or says why the model cannot have it
source.py     at each call of the decoder: decides what to keep and what may be shared
inputs.py     reads the mask, the labels and the tokens from the device, in one wait
tree.py       finds the common prefixes, on the host
sharing.py    says when equal prefixes may still differ, as under dropout
layout.py     moves tensors between `[rows, length]` and the one row, with indexing.py
masks.py      recognises the model's masks
kernels.py    attention over the one row, with cpu_varlen.py
guard.py      stops the run if the loss reads a dropped position, with zero_slope.py
"""
