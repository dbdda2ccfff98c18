"""Decides what a rank's memory is used for. The maths stays the same.

`ladder.plan_memory` is the one decision. `budget.Budget` and `savers.BatchFitter` call it for a running engine, and
`preview` calls it for `truezero plan` with estimates from a model on the meta device.

    ladder.py  uses.py  activation_size.py        the decision and its arithmetic: pure functions
    budget.py  savers.py                          the engine's extension, and its choice of chunks, tiles and offload
    baseline.py  meter.py  allocator.py  host.py  measurements of a step, the device, its allocator and the host
    caches.py  kept_activations.py                what spare memory holds
    offload.py  gradient_dtype.py                 activations in host memory; 16-bit gradient traffic
    estimate.py  experts.py  tracing.py           a rank's memory and traffic, from shapes alone
    job.py  adapters.py  quantization.py          the model that `truezero plan` is asked about, on the meta device
    out_of_memory.py  budget_hint.py              what a run is told when its device is full, or idle
    choices.py  preview.py                        the configs that `truezero plan` compares, and its view of a budget
"""
