"""The model behind the checkpoint fixtures, and checkpoints written without an engine."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import truezero
from support.training import masters, seeded
from truezero.checkpoint import codec, writer
from truezero.checkpoint.contents import Piece, RunRecord, TensorInfo
from truezero.checkpoint.formats import open_checkpoint
from truezero.core.runtime import runtime

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "fixtures"
DEEPSPEED_FIXTURES = sorted(path.parent for path in FIXTURES.glob("deepspeed/*/expected.safetensors"))


class Tiny(nn.Module):
    """Has a tie, a frozen weight, buffers, odd sizes, and a parameter with fewer elements than there are ranks."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(37, 13), nn.Linear(13, 13)
        self.fc1, self.fc2, self.norm = nn.Linear(13, 25), nn.Linear(25, 13), nn.LayerNorm(13)
        self.gain, self.head = nn.Parameter(torch.ones(1)), nn.Linear(13, 37, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.weight.requires_grad_(False)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 13))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.dropout = dropout

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embed(tokens[:, :-1]))
        hidden = F.dropout(hidden * self.scale.to(hidden.dtype), self.dropout)
        hidden = hidden + self.gain * self.fc2(F.gelu(self.fc1(hidden)))
        return F.cross_entropy(self.head(self.norm(hidden)).float().flatten(0, 1), tokens[:, 1:].flatten())


def two_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "lr": 1e-2, "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim <= 1], "lr": 5e-3, "weight_decay": 0.0},
    ]


def batch(step, rank):
    return torch.randint(0, 37, (2, 9), generator=torch.Generator().manual_seed(1000 + 10 * step + rank))


def sample_tensors(seed, width=50):
    generator = torch.Generator().manual_seed(seed)
    return {
        "weight/matrix": torch.randn(width, 7, generator=generator),
        "weight/half": torch.randn(5, generator=generator).bfloat16(),
        "weight/empty": torch.empty(0, 3),
        "buffer/count": torch.tensor(seed),
        "buffer/mask": torch.rand(3, 3, generator=generator) > 0.5,
    }


def write_tensors(root, tag, tensors, *, background=False, ties=None, run=None, **destination):
    """Each rank writes an equal stretch of each tensor."""
    rank, ranks = runtime.connect().rank, runtime.world.size
    pieces = []
    for key, tensor in tensors.items():
        start, stop = (tensor.numel() * index // ranks for index in (rank, rank + 1))
        stretch = tensor.reshape(-1)[start:stop]
        pieces.append(Piece(key, TensorInfo(tuple(tensor.shape), tensor.dtype), start, stop, lambda s=stretch: s))
    if rank == 0:
        pieces.append(Piece.whole("run", codec.bytes_tensor(codec.encode(RunRecord(**run or {}).model_dump(), "run"))))
    writer.write(writer.Destination(root, tag, **destination), pieces, ties or {}, background=background)


def read_tensors(root, tag=None):
    with open_checkpoint(root, tag) as checkpoint:
        return {key: checkpoint.read_whole(key) for key in checkpoint.tensors if key != "run"}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x55
    path.write_bytes(data)


def tiny_engine(settings, seed=0, optimizer=torch.optim.AdamW, dropout=0.0, model=None, **arguments):
    model = seeded(lambda: Tiny(dropout), seed) if model is None else model
    built = optimizer and optimizer(two_groups(model))
    return truezero.initialize(model=model, optimizer=built, config=settings, **arguments)[0]


def own_batch(model, rank, step):
    return model(batch(step, rank))


def shared_batch(model, rank, step):
    """Twelve rows dealt out evenly, so that 1, 2, 3 and 4 ranks compute the same mean."""
    rows = torch.cat([batch(step, index) for index in range(6)])
    return model(rows[rank :: torch.distributed.get_world_size()])


def whole_state(engine):
    """Masters, buffers and optimizer tensors by name, as in the fixtures' `expected.safetensors`. Collective."""
    model = engine.module
    state = {f"weight/{name}": value.clone() for name, value in (masters(model) | dict(model.named_buffers())).items()}
    for name, param in model.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq") if param.requires_grad else ():
            state[f"{moment}/{name}"] = truezero.utils.safe_get_full_optimizer_state(param, moment)
    return state
