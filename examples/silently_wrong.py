"""Plain PyTorch trains this model without complaint, on wrong gradients. The audit says why, at step 1.

    python examples/silently_wrong.py

Each block draws its dropout mask from a generator of its own, to make runs repeatable. A checkpoint restores only
torch's default generator, so backward recomputes the block with another mask than the one that produced the loss.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import truezero
from truezero.errors import AuditError


class Block(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.generator = torch.Generator().manual_seed(0)
        self.checkpointed = checkpointed

    def compute(self, x):
        hidden = self.up(x).relu()
        keep = torch.rand(hidden.shape, generator=self.generator).to(x.device) > 0.5
        return x + self.down(2 * hidden * keep)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.checkpointed else self.compute(x)


def build(checkpointed):
    torch.manual_seed(0)
    return nn.Sequential(Block(checkpointed), Block(checkpointed))


def loss_and_gradient(model, batch):
    loss = model(batch).square().mean()
    loss.backward()
    return loss.item(), model[0].up.weight.grad


batch = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))
right_loss, right = loss_and_gradient(build(checkpointed=False), batch)
loss, wrong = loss_and_gradient(build(checkpointed=True), batch)
print(f"Plain PyTorch: the loss is {loss:.6f} with the checkpoint and {right_loss:.6f} without,")
print(f"but the first layer's gradient is off by {(wrong - right).norm() / right.norm():.0%}.\n", flush=True)

config = {
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "zero_optimization": {"stage": 3},
    "audit": {"enabled": True},  # Or leave the script as it is, and start it with `truezero run --audit`.
}
engine, *_ = truezero.initialize(model=build(checkpointed=True), config=config)
try:
    engine.backward(engine(batch.to(engine.device)).square().mean())
    engine.step()
except AuditError as error:
    print(f"\n{error}")
else:
    raise SystemExit("The audit missed it.")
