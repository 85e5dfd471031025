"""Work beside training, which is retried or skipped when memory runs out and never ends a run."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

from shoestring.distributed.device import Hardware
from shoestring.distributed.out_of_memory import is_shared_shortage
from shoestring.models.train_module import TrainModule
from shoestring.objectives.base import Objective
from shoestring.tasks.base import FinetuneTask

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def within_memory(
    job: str, work: Callable[[], Result], hardware: Hardware, scorer: TrainModule | None = None
) -> Result | None:
    """Return the result of `work`, or None with a warning if it does not fit in memory.

    The `scorer`'s eval.batch is halved first, and stays so if that helps. A user's own batches
    are left whole, since their loss may compare the rows.
    """
    original_size = 1
    if isinstance(scorer, Objective | FinetuneTask):
        original_size = scorer.settings.eval.batch
    size = original_size
    while True:
        try:
            return work()
        except Exception as error:
            if not is_shared_shortage(error, hardware.group):
                raise
        free_memory(hardware)
        if size == 1:
            _set_eval_batch(scorer, original_size)
            log.warning(f"Out of memory: going on without {job}.")
            return None
        size = (size + 1) // 2
        _set_eval_batch(scorer, size)
        log.warning(f"Out of memory: trying {job} again with eval.batch={size}.")


def free_memory(hardware: Hardware) -> None:
    """Free unused tensors. Call it outside the `except` block, whose traceback holds them."""
    gc.collect()
    hardware.backend.empty_cache()


def _set_eval_batch(module: TrainModule | None, size: int) -> None:
    if isinstance(module, Objective | FinetuneTask):
        scoring = module.settings.eval.model_copy(update={"batch": size})
        module.settings = module.settings.model_copy(update={"eval": scoring})
