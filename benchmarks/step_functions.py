"""Lists the functions of truezero that one steady stage-3 step enters, apart from lambdas and comprehensions.

truezero run --num_gpus 2 benchmarks/step_functions.py
"""

import collections
import sys
from pathlib import Path

import torch
from torch import nn

import truezero

zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
config = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
engine = truezero.initialize(model=nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), config=config)[0]
batch, entered = torch.randn(4, 16, device=engine.device), collections.Counter()
for step in range(5):
    sys.setprofile((lambda frame, event, _: event == "call" and entered.update([frame.f_code])) if step == 4 else None)
    engine.backward(engine(batch).square().mean())
    engine.step()
sys.setprofile(None)

root, by_file = Path(truezero.__file__).parent, collections.defaultdict(list)
for code in entered:
    if Path(code.co_filename).is_relative_to(root) and not code.co_name.startswith("<"):
        by_file[Path(code.co_filename).relative_to(root)].append(code)
if engine.global_rank == 0:
    for file, codes in sorted(by_file.items()):
        print(file, *(code.co_name for code in codes))
    codes = [code for found in by_file.values() for code in found]
    print(f"{len(codes)} functions in {len(by_file)} files, entered {sum(entered[code] for code in codes)} times")
