"""A run folder, and what it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack, cast

from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.readers.sources import absolute
from shoestring.records import RunRecord, Summary
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import build, updated
from shoestring.settings.schema import Settings
from shoestring.settings.yaml_io import read_settings, to_yaml
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.migrations import upgrade_run_record, upgrade_run_settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import LOCK, read_json, remove, write_json, write_text

VERSION = 1


class RunFolder:
    """The paths in a run's folder, and the reading and writing of its files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"  # written first: it marks the folder as a run
        self.config = path / "config.yaml"  # written last: the run has begun
        self.tokenizer = path / "tokenizer.json"
        self.metrics = path / "metrics.jsonl"
        self.replayed = path / "replayed.jsonl"
        self.summary = path / "summary.json"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.prices = path / "prices.json"
        self.proxy = path / "proxy"
        self.folds = path / "folds"
        self.probe = path / "probe.json"  # written once every head is
        self.head = path / "head.safetensors"
        self.predictions = path / "predictions"

    def for_fold(self, number: int) -> "RunFolder":
        """Return a view with the run's record, and a fold's own checkpoints and summary."""
        fold = RunFolder(self.folds / str(number))
        view = RunFolder(self.path)
        view.checkpoints = fold.checkpoints
        view.summary = fold.summary
        view.metrics = fold.metrics
        view.replayed = fold.replayed
        view.head = fold.head
        return view

    def is_run(self) -> bool:
        """Tell whether the folder has a run's record, even if the run never began."""
        return self.record.is_file() and "starts" in read_json(self.record)

    def has_begun(self) -> bool:
        """Tell whether the run's record and settings are both written."""
        return self.is_run() and self.config.is_file()

    def has_trained(self) -> bool:
        """Tell whether the folder holds any work that a new run would destroy."""
        has_log = self.metrics.is_file() and self.metrics.stat().st_size > 0
        has_results = self.model.exists() or self.folds.exists() or self.probe.exists()
        return has_log or has_results or any(Checkpoints(self.checkpoints).steps())

    def is_midway(self) -> bool:
        """Tell whether the run has a checkpoint to go on from, and has not ended."""
        return bool(Checkpoints(self.checkpoints).steps()) and not self.has_ended()

    def clear(self) -> None:
        """Delete the files of a run that has not trained, so that another can begin here."""
        for file in (self.config, self.summary, self.prices, self.replayed, self.head):
            file.unlink(missing_ok=True)
        remove(self.checkpoints)
        remove(self.proxy)

    def has_ended(self) -> bool:
        """Tell whether the run has nothing left to do: it finished, stopped early or diverged."""
        if not self.summary.is_file() or "extending" in self.read_record():
            return False
        status = self.read_summary()["status"]
        if status == "finished":
            return self.model.is_dir()  # a missing one is exported again, from a checkpoint
        return status != "interrupted"

    def read_record(self) -> RunRecord:
        """Return run.json in today's format."""
        return cast(RunRecord, upgrade_run_record(read_json(self.record, VERSION)))

    def update_record(self, **changes: Unpack[RunRecord]) -> None:
        """Change these keys of run.json, and leave the rest as stored. None removes a key."""
        record: dict[str, object] = {"version": VERSION}
        if self.record.exists():
            record = read_json(self.record, VERSION)
        record.update(changes)
        write_json(self.record, {key: value for key, value in record.items() if value is not None})

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer, self.read_record()["end_token"])

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.update_record(end_token=tokenizer.end_token)
        write_text(self.tokenizer, tokenizer.backend.to_str())

    def read_architecture(self) -> Architecture:
        return Architecture.from_flat(self.read_record()["architecture"])

    def read_summary(self) -> Summary:
        return cast(Summary, read_json(self.summary, VERSION))

    def read_settings(self) -> Settings:
        """Return the settings in config.yaml, with the meaning that they had when written."""
        return build(upgrade_run_settings(read_settings(self.config)))

    def write_settings(self, settings: Settings) -> None:
        """Write config.yaml with absolute paths, so that the run resumes from any directory."""
        paths = {
            "corpus": [absolute(name) for name in settings.corpus],
            "valid": [absolute(name) for name in settings.valid],
        }
        write_text(self.config, to_yaml(updated(settings, paths)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training here. The system drops the lock if this one dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it to end, or stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()


class Run:
    """The result of `train`. It can stand wherever a path or a MODEL can."""

    def __init__(self, folder: Path, summary: Summary, settings: Settings) -> None:
        self.folder = folder
        self.summary = summary
        self.settings = settings
        self.model = RunFolder(folder).model  # the transformers folder

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.summary['status']}>"
