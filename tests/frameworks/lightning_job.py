"""A tiny Lightning job. As a script it trains at stage 3, on two ranks that Lightning starts by itself."""

import dataclasses
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from truezero.lightning import TruezeroStrategy


@dataclasses.dataclass
class Options:
    width: int = 7
    rate: float = 0.1


class Network(lightning.LightningModule):
    def build(self, options):
        torch.manual_seed(0)
        sizes = [(5, options.width), (options.width, options.width), (options.width, options.width), (options.width, 3)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)
        self.rate, self.losses = options.rate, []

    def loss(self, batch):
        hidden, target = batch
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return torch.nn.functional.mse_loss(hidden, target)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("validation", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Regression(Network):
    def __init__(self, options, more=None):
        super().__init__()
        self.save_hyperparameters()
        self.build(options)


class BuiltLate(Network):
    """Lightning calls `configure_model` under `zero.Init`."""

    def configure_model(self):
        if not hasattr(self, "layers"):
            self.build(Options())


class FromOneConfig(Network):
    """Its hyperparameters are the Hydra config itself."""

    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters(options)
        self.build(options)


def loader(seed=0):
    rows = torch.randn(24, 8, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows[:, :5], rows[:, 5:]), batch_size=2)


def strategy(stage, **more):
    zero = {"stage": stage} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    config = {"zero_allow_untested_optimizer": True, "zero_optimization": zero, "train_micro_batch_size_per_gpu": 2}
    return TruezeroStrategy(config=config | more)


def trainer(folder, strategy, epochs=2, **changes):
    return lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        **{"accumulate_grad_batches": 2, "gradient_clip_val": 0.3} | changes,
    )


if __name__ == "__main__":
    trainer(sys.argv[1], TruezeroStrategy(stage=3)).fit(Regression(Options()), loader(), loader(1))
