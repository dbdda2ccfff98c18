"""The figures of one optimizer step, as a line of text and as named values."""

from dataclasses import dataclass, field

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
    wait_seconds: float
    phase_seconds: dict[str, float]
    memory_bytes: int
    # By name, such as the load on the experts.
    further: dict[str, float] = field(default_factory=dict)

    def line(self, *, with_phases: bool) -> str:
        optional = {"loss": self.loss, "lr": self.learning_rate, "grad norm": self.grad_norm}
        parts = [f"step {self.step}"]
        parts += [f"{name} {value:.4g}" for name, value in optional.items() if value is not None]
        if self.loss_scale is not None:
            parts.append(f"loss scale {self.loss_scale:g}")
        parts.append(f"{self.samples_per_second:.1f} samples/s")
        parts.append(f"{self.step_seconds * 1e3:.0f} ms, {self.wait_seconds * 1e3:.0f} waiting")
        if with_phases and self.phase_seconds:
            parts.append(", ".join(f"{phase} {seconds * 1e3:.0f} ms" for phase, seconds in self.phase_seconds.items()))
        parts.append(f"{self.memory_bytes / 2**30:.2f} GiB")
        parts += [f"{name.replace('_', ' ')} {value:.3g}" for name, value in self.further.items()]
        return " | ".join(parts)

    def events(self, *, with_phases: bool) -> list[Event]:
        """The step's metrics as events, under DeepSpeed's names where it has them, so that dashboards keep working."""
        values = {
            "train_loss": self.loss,
            "lr": self.learning_rate,
            "grad_norm": self.grad_norm,
            "loss_scale": self.loss_scale,
            "samples_per_second": self.samples_per_second,
            "elapsed_time_ms_total": self.step_seconds * 1e3,
            "elapsed_time_ms_waiting": self.wait_seconds * 1e3,
            "memory_bytes": self.memory_bytes,
            **self.further,
        }
        if with_phases:
            values |= {f"elapsed_time_ms_{phase}": seconds * 1e3 for phase, seconds in self.phase_seconds.items()}
        return [(f"Train/Samples/{name}", value, self.samples) for name, value in values.items() if value is not None]
