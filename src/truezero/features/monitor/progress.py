"""What the engine tells its user: a few lines at the start, and a record of each step for the monitor."""

import time
import weakref

from torch import Tensor, nn

from truezero import log
from truezero.config.memory import decimal_size
from truezero.features.monitor.monitor import Monitor
from truezero.features.monitor.record import StepRecord
from truezero.features.monitor.step_meter import StepMeter
from truezero.features.monitor.work import peak_flops
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.model import ShardedModel


def announce(model: ShardedModel, optimizer: ShardedOptimizer) -> None:
    settings, world, flats = model.settings, model.world, model.flats
    batch, clipping = model.batch, settings.gradient_clipping
    ranks = f"1 rank on {world.device}"
    if world.size > 1:
        ranks = f"{world.size} ranks on {world.device.type} over {model.mesh.transport}"
    counts = [sum(flat.plan.numel for flat in flats if flat.placement.trainable or not only) for only in (False, True)]
    whole = sum(flat.buffer.data.nbytes for flat in flats if flat.buffer)
    masters = sum(flat.master.stored.nbytes for flat in flats if not flat.master.is_view)
    trained = [flat for flat in model.grads.flats if flat.placement.trainable]
    gradients = sum(flat.layout.shard_numel * flat.grad.dtype.itemsize for flat in trained)
    moment = sum(flat.layout.shard_numel * flat.placement.moment_dtype.itemsize for flat in trained)
    dtype = str(settings.dtype).removeprefix("torch.")
    log.inform(f"{_name(model.module)}: {ranks}, ZeRO stage {settings.zero.stage}, {dtype}")
    log.inform(f"{counts[0]:,} parameters, {counts[1]:,} of them trainable, in {len(model.units)} units")
    if optimizer.optimizer is None:
        log.inform(f"No optimizer. Per rank: {decimal_size(whole + masters)} of weights")
        return
    log.inform(
        f"Batch {batch.train_batch_size} = {batch.micro_batch_size} per rank x {batch.accumulation} accumulated x "
        f"{model.mesh.data_parallel_size}; {type(optimizer.optimizer).__name__}; "
        + (f"gradients clipped to norm {clipping:g}" if clipping else "no gradient clipping")
    )
    log.inform(
        f"Per rank: {decimal_size(whole + masters)} of weights, {decimal_size(gradients)} of gradients, and "
        f"{decimal_size(moment)} for each moment of the optimizer"
    )


def _name(module: nn.Module) -> str:
    """Its class, and where a transformers model came from."""
    module = getattr(module, "_orig_mod", module)
    source = getattr(getattr(module, "config", None), "name_or_path", None)
    return type(module).__name__ + (f" ({source})" if isinstance(source, str) and source else "")


class Progress(StepMeter):
    """Makes the monitor's records. It times only the steps that are reported, or all with `wall_clock_breakdown`."""

    def __init__(self, model: ShardedModel, optimizer: ShardedOptimizer, monitor: Monitor) -> None:
        super().__init__(model)
        self._optimizer: ShardedOptimizer = weakref.proxy(optimizer)
        self._monitor, self._step_state, self._settings = monitor, model.step_state, model.settings
        self._trains = optimizer.optimizer is not None
        is_narrow = (model.settings.autocast_dtype or model.settings.dtype).itemsize == 2
        self._peak_flops = peak_flops(model.world.device) if is_narrow else None
        self._losses: list[Tensor] = []
        self._restart()

    def _restart(self) -> None:
        self._since, self._steps, self._traffic = time.perf_counter(), 0, self._world.watchdog.traffic.copy()

    def wants_step(self) -> bool:
        is_due = self._settings.wall_clock_breakdown or self._monitor.due(self._step_state.steps + 1)
        return is_due and self._trains

    def before_backward(self, loss: Tensor, *, is_share: bool) -> None:
        if self._monitor.due(self._step_state.steps + 1):
            self._losses.append(loss.detach().float().mean() / (1 if is_share else self._step_state.length))

    def after_step(self, learning_rate: float, samples: int) -> None:
        optimizer = self._optimizer
        self._steps += 1
        if not self._monitor.due(self._step_state.steps):
            return
        losses, self._losses = self._losses, []
        reading = self.read("reporting a step", float(sum(losses)) if losses else None)
        extra_metrics = {name: value for each in optimizer.model.extensions for name, value in each.metrics().items()}
        seconds = time.perf_counter() - self._since
        flops = reading.work.flops / seconds / self._world.size
        record = StepRecord(
            step=self._step_state.steps,
            samples=samples,
            loss=reading.loss,
            learning_rate=learning_rate,
            grad_norm=optimizer.grad_norm,
            loss_scale=optimizer.loss_scale if self._settings.scales_loss else None,
            step_seconds=seconds / self._steps,
            samples_per_second=optimizer.model.batch.train_batch_size * self._steps / seconds,
            part_seconds=reading.parts,
            call_seconds=reading.calls,
            memory_bytes=reading.peak_bytes,
            tokens_per_second=reading.work.tokens / seconds or None,
            tflops=flops / 1e12 or None,
            utilization=flops / self._peak_flops if flops and self._peak_flops else None,
            slowest=reading.slowest,
            extra_metrics=extra_metrics,
        )
        self._monitor.report(record)
        self._restart()

    def metrics(self) -> dict[str, float]:
        """For `comms_logger`: what this rank sends in a step."""
        sent = self._world.watchdog.traffic - self._traffic if self._settings.comms_logger.enabled else {}
        return {f"{purpose}_MB": nbytes / self._steps / 1e6 for purpose, nbytes in sent.items() if purpose != "control"}

    def before_destroy(self) -> None:
        self._monitor.close()
