"""A plain accelerate loop, which names no engine: python accelerate_loop.py FOLDER."""

import sys
from pathlib import Path

import accelerate
import torch

STEPS, ACCUMULATION, ROWS = 4, 2, 3


def parts():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.randn(STEPS * ACCUMULATION * ROWS * 2, 5)


def loss_of(model, batch):
    return (model(batch) - batch[:, :1]).square().mean()


def main(folder, **options):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=ACCUMULATION, **options)
    model, optimizer, rows = parts()
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, ROWS))

    def train(batches):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()

    batches = list(loader)
    train(batches[:4])
    accelerator.save_state(folder / "state")
    train(batches[:2])  # a detour that loading must undo
    accelerator.load_state(folder / "state")
    train(batches[4:])
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        torch.save({"weights": weights, "stage": model.zero_optimization_stage()}, folder / "result.pt")
    accelerator.wait_for_everyone()


def in_one_process(limit=1.0):
    model, optimizer, rows = parts()
    for batch in rows.chunk(STEPS):
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
