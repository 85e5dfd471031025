"""What a run leaves when its loop ends: a model, if there is one to trust, and a summary."""

import re
from functools import partial
from typing import Any

from shoestring.engine.loop import Loop
from shoestring.errors import InputError
from shoestring.events import Status
from shoestring.files import file_sha256, write_json
from shoestring.hub.card import training_section
from shoestring.hub.folder import WEIGHTS, save_model
from shoestring.models.generation import Sampling
from shoestring.models.spelling import parameter_count
from shoestring.runs.assembly import Opened
from shoestring.runs.folder import VERSION, RunFolder
from shoestring.runs.using import write


def export_and_summarise(
    folder: RunFolder, opened: Opened, loop: Loop, status: Status, facts: dict[str, Any]
) -> dict[str, Any]:
    exports = status != "interrupted" and loop.updater.is_finite()
    summary = _summary(opened, loop, status) | facts

    def conclude(task: Any) -> dict[str, Any]:
        if exports:
            summary.update(_export(folder, opened, task, summary))
        write_json(folder.summary, summary)
        return summary

    with loop.updater.scored_task() as task:
        return loop.team.by_leader(partial(conclude, task))


def _summary(opened: Opened, loop: Loop, status: Status) -> dict[str, Any]:
    clock, usage = loop.clock, loop.clock.usage
    return {
        "version": VERSION,
        "status": status,
        "steps": usage.steps,
        "tokens": usage.tokens,
        "epochs": usage.epochs,
        "flops": usage.flops,
        "parameters": parameter_count(loop.updater.task),
        "budget": {"unit": clock.budget.unit, "total": clock.total, "spent": clock.spent},
        "training_seconds": usage.seconds,
        "weights_sha256": None,
        "sample": None,
        "data": opened.material.facts(),
    }


def _export(
    folder: RunFolder, opened: Opened, task: Any, summary: dict[str, Any]
) -> dict[str, Any]:
    (settings, material, hardware), sample = opened, None
    history = training_section(settings, summary, str(hardware))
    save_model(folder.model, task.eval().model, material.tokenizer, history)
    if summary["status"] == "finished":
        material.conclude(folder, task, hardware)
        if task.model.shape.family == "decoder" and not settings.task.name:
            sample = sample_text(opened, settings.log.prompt, task)
    return {"weights_sha256": file_sha256(folder.model / WEIGHTS), "sample": sample}


def sample_text(opened: Opened, prompt: str | None, task: Any) -> str:
    model = task.model
    is_decoder = model.shape.family == "decoder"
    prompt = prompt or ("" if is_decoder else "It was a [MASK] day.")
    if model.shape.family == "encoder" and not re.search(r"\[MASK\]|<mask>", prompt):
        prompt += " [MASK]"
    sampling = Sampling(0.8 if is_decoder else 0, 50, 1.0, 0)
    try:
        return write(model, opened.material.tokenizer, prompt, 80, sampling)
    except InputError as error:  # a prompt is no reason to lose a run
        return f"Setting log.prompt: {error}"
