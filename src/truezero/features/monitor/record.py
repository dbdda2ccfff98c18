"""The figures of one optimizer step, as a line of text and as named values."""

from dataclasses import dataclass, field

from truezero.config.memory import decimal_size
from truezero.features.monitor.step_meter import Slowest

# A name, a value, and the number of samples seen so far, which is the x axis.
Event = tuple[str, float, int]


@dataclass(frozen=True)
class StepRecord:
    step: int
    samples: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None
    loss_scale: float | None
    step_seconds: float
    samples_per_second: float
    # By `step_meter.PARTS`, and by the engine's calls.
    part_seconds: dict[str, float]
    call_seconds: dict[str, float]
    # The peak, on the rank where it is highest.
    memory_bytes: int
    tokens_per_second: float | None = None
    # For each rank, and as a share of what its GPU can do.
    tflops: float | None = None
    utilization: float | None = None
    slowest: Slowest | None = None
    # By name, such as the load on the experts.
    extra_metrics: dict[str, float] = field(default_factory=dict)

    def line(self, *, with_calls: bool) -> str:
        optional = {"loss": self.loss, "lr": self.learning_rate, "grad norm": self.grad_norm}
        parts = [f"step {self.step}"]
        parts += [f"{name} {value:.4g}" for name, value in optional.items() if value is not None]
        if self.loss_scale is not None:
            parts.append(f"loss scale {self.loss_scale:g}")
        parts.append(self._speed())
        total = sum(self.part_seconds.values()) or 1
        shares = (f"{part} {seconds / total:.0%}" for part, seconds in self.part_seconds.items())
        parts.append(f"{self.step_seconds * 1e3:.0f} ms: {', '.join(shares)}")
        if self.slowest:
            parts.append(f"slowest rank {self.slowest.rank}, +{self.slowest.lag * 1e3:.0f} ms in {self.slowest.part}")
        if with_calls and self.call_seconds:
            parts.append(", ".join(f"{call} {seconds * 1e3:.0f} ms" for call, seconds in self.call_seconds.items()))
        parts.append(f"peak {decimal_size(self.memory_bytes)}")
        parts += [f"{name.replace('_', ' ')} {value:.3g}" for name, value in self.extra_metrics.items()]
        return " | ".join(parts)

    def _speed(self) -> str:
        text = f"{self.samples_per_second:.1f} samples/s"
        text += f", {self.tokens_per_second:,.0f} tokens/s" if self.tokens_per_second else ""
        text += f", {self.tflops:.3g} TFLOP/s a rank" if self.tflops else ""
        return text + (f", MFU {self.utilization:.0%}" if self.utilization else "")

    def events(self, *, with_calls: bool) -> list[Event]:
        """The step's metrics as events, under DeepSpeed's names where it has them, so that dashboards keep working."""
        seconds = {"total": self.step_seconds} | self.part_seconds | (self.call_seconds if with_calls else {})
        values = {
            "train_loss": self.loss,
            "lr": self.learning_rate,
            "grad_norm": self.grad_norm,
            "loss_scale": self.loss_scale,
            "samples_per_second": self.samples_per_second,
            "tokens_per_second": self.tokens_per_second,
            "tflops_per_rank": self.tflops,
            "mfu": self.utilization,
            **{f"elapsed_time_ms_{name}": value * 1e3 for name, value in seconds.items()},
            "slowest_rank": self.slowest.rank if self.slowest else None,
            "memory_bytes": self.memory_bytes,
            **self.extra_metrics,
        }
        return [(f"Train/Samples/{name}", value, self.samples) for name, value in values.items() if value is not None]
