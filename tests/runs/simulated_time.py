"""A clock for runs that moves only when they work, so that a test of timing is exact and quick."""

from itertools import cycle

from shoestring.engine.step import TrainStep

READERS = ("api.train", "runs.train", "runs.deadline", "engine.stopwatch", "store.manager")


class SimulatedTime:
    """Takes the place of the module `time`. Updates take `update_seconds`, each value in turn."""

    def __init__(self, monkeypatch, update_seconds):
        self.worked = 0.0
        self.suspended = 0.0
        durations = cycle(update_seconds)
        update = TrainStep.update

        def timed_update(*arguments):
            self.worked += next(durations)
            return update(*arguments)

        monkeypatch.setattr(TrainStep, "update", timed_update)
        monkeypatch.setattr("shoestring.engine.stopwatch._INTERVAL", 1e6)  # its thread never reads
        for module in READERS:
            monkeypatch.setattr(f"shoestring.{module}.time", self)

    def time(self):
        return self.worked + self.suspended

    def perf_counter(self):
        self.worked += 1e-6  # so that nothing takes no time
        return self.time()

    def process_time(self):
        return self.worked
