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
    """And the user's own code, so that a wrong path is known before any work."""
    paths = [("log.observers", path) for path in settings.log.observers]
    paths += [("optimizer.name", settings.optimizer.name), ("depth.policy", settings.depth.policy)]
    for setting, path in (*paths, ("selection.policy", settings.selection.policy)):
        if ":" in path:
            plugins.load(path, setting)
    for name in ("tensorboard", "wandb"):
        if getattr(settings.log, name):
            require(f"Setting log.{name}", name)


def build_trackers(settings: Settings, folder: Path) -> Iterator[Observer]:
    require_packages(settings)
    if settings.log.csv:
        yield CsvFile(folder / "metrics.csv")
    if settings.log.tensorboard:
        yield TensorBoard(folder / "tensorboard", settings.log.share_samples)
    if settings.log.wandb:
        yield WeightsAndBiases(folder, settings)
    yield from (plugins.instance(path, "log.observers") for path in settings.log.observers)


class TensorBoard:
    def __init__(self, folder: Path, share_samples: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open, self._folder, self._share_samples = SummaryWriter, folder, share_samples
        self._writer: Any = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):  # hide what was logged after the checkpoint
            self._writer = self._open(str(self._folder), purge_step=event.step + 1)
        for name, value in scalars_of(event).items():
            self._writer.add_scalar(name, value, event.step)
        if isinstance(event, Inspected):
            for name, histogram in event.histograms.items():
                self._writer.add_histogram_raw(name, *_raw(histogram), global_step=event.step)
        elif isinstance(event, Sampled) and self._share_samples:  # it would be read as Markdown
            self._writer.add_text("sample", f"<pre>{html.escape(event.text)}</pre>", event.step)
        elif isinstance(event, Saved):
            self._writer.flush()
        elif isinstance(event, Finished):
            self._writer.close()


def _raw(histogram: Histogram) -> tuple[object, ...]:
    edges, counts = histogram.edges, histogram.counts
    bins = [*zip(((low + high) / 2 for low, high in pairwise(edges)), counts, strict=True)]
    moments = (sum(count * middle**power for middle, count in bins) for power in (0, 1, 2))
    return edges[0], edges[-1], *moments, edges[1:], counts


class WeightsAndBiases:
    def __init__(self, folder: Path, settings: Settings) -> None:
        import wandb

        self._wandb, self._folder, self._settings = wandb, folder, settings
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
        if not (id_file := self._folder / "wandb-id.txt").exists():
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
