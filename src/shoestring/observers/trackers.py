"""The observers that the `log` settings ask for: TensorBoard, Weights & Biases and others."""

import html
import secrets
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from shoestring.events import Event, Finished, Histogram, Inspected, Sampled, Saved, Started
from shoestring.observers.files import CsvFile, scalars_of
from shoestring.protocols import Observer
from shoestring.settings.keys import shareable
from shoestring.settings.schema import Settings
from shoestring.utils import plugins
from shoestring.utils.files import write_text
from shoestring.utils.plugins import require


def require_packages(settings: Settings) -> None:
    """Check that the trackers and the user's own code can be imported, before any work is done."""
    named = [("log.observers", path) for path in settings.log.observers]
    named += [
        ("optimizer.name", settings.optimizer.name),
        ("depth.policy", settings.depth.policy),
        ("selection.policy", settings.selection.policy),
    ]
    for setting, path in named:
        if ":" in path:
            plugins.load(path, setting)
    for name in ("tensorboard", "wandb"):
        if getattr(settings.log, name):
            require(f"Setting log.{name}", name)


def build_trackers(settings: Settings, folder: Path) -> Iterator[Observer]:
    """Yield the observers that the `log` settings switch on."""
    require_packages(settings)
    if settings.log.csv:
        yield CsvFile(folder / "metrics.csv")
    if settings.log.tensorboard:
        yield TensorBoard(folder / "tensorboard", settings.log.share_samples)
    if settings.log.wandb:
        yield WeightsAndBiases(folder, settings)
    yield from (plugins.instance(path, "log.observers") for path in settings.log.observers)


class TensorBoard:
    """Writes every event's numbers, and any histograms, as TensorBoard events."""

    def __init__(self, folder: Path, share_samples: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open_writer = SummaryWriter
        self._folder = folder
        self._share_samples = share_samples
        self._writer: Any = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):  # hide what was logged after the checkpoint
            self._writer = self._open_writer(str(self._folder), purge_step=event.step + 1)
        for name, value in scalars_of(event).items():
            self._writer.add_scalar(name, value, event.step)
        if isinstance(event, Inspected):
            for name, histogram in event.histograms.items():
                raw = _as_raw_histogram(histogram)
                self._writer.add_histogram_raw(name, **raw, global_step=event.step)
        elif isinstance(event, Sampled) and self._share_samples:  # it would be read as Markdown
            self._writer.add_text("sample", f"<pre>{html.escape(event.text)}</pre>", event.step)
        elif isinstance(event, Saved):
            self._writer.flush()
        elif isinstance(event, Finished):
            self._writer.close()


def _as_raw_histogram(histogram: Histogram) -> dict[str, object]:
    """Return the arguments of `add_histogram_raw`, with each value at the middle of its bin."""
    middles = [(low + high) / 2 for low, high in pairwise(histogram.edges)]
    bins = list(zip(middles, histogram.counts, strict=True))
    return {
        "min": histogram.edges[0],
        "max": histogram.edges[-1],
        "num": sum(histogram.counts),
        "sum": sum(count * middle for middle, count in bins),
        "sum_squares": sum(count * middle**2 for middle, count in bins),
        "bucket_limits": histogram.edges[1:],
        "bucket_counts": histogram.counts,
    }


class WeightsAndBiases:
    """Reports to one Weights & Biases run, which a resumed run goes on with."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        import wandb

        self._wandb = wandb
        self._folder = folder
        self._settings = settings
        self._run: Any = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._start()
        values: dict[str, object] = {**scalars_of(event)}
        if isinstance(event, Inspected):
            for name, each in event.histograms.items():
                values[name] = self._wandb.Histogram(np_histogram=(each.counts, each.edges))
        elif isinstance(event, Sampled) and self._settings.log.share_samples:
            values["sample"] = self._wandb.Html(f"<pre>{html.escape(event.text)}</pre>")
        if values:
            self._run.log(values | {"update": event.step})
        if isinstance(event, Finished):
            self._run.finish()

    def _start(self) -> None:
        id_file = self._folder / "wandb-id.txt"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(8))
        self._run = self._wandb.init(
            project=self._settings.log.wandb,
            id=id_file.read_text(encoding="utf-8").strip(),
            name=self._folder.resolve().name,
            resume="allow",
            reinit="create_new",
            dir=self._folder,
            # The terminal shows samples, and the metadata holds paths.
            settings=self._wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, quiet=True
            ),
        )
        self._run.config.update(shareable(self._settings), allow_val_change=True)
        # Its own count of steps cannot go back, as ours does after a crash.
        self._run.define_metric("*", step_metric="update")
