"""The built-in plug-ins: a name, and where its spec is.

The specs are imported on first use, so that a wrong name is refused before torch has loaded.
"""

from importlib import import_module
from typing import Any

OPTIMIZERS = {
    "adamw": "optim.adamw:ADAMW",
    "adamwscale": "optim.adamw:ADAMWSCALE",
    "adafactor": "optim.adamw:ADAFACTOR",
    "lamb": "optim.lamb:LAMB",
    "lion": "optim.lion:LION",
    "sophia": "optim.sophia:SOPHIA",
    "muon": "optim.muon:MUON",
}

OBJECTIVES = {
    "causal_lm": "objectives.causal_lm:CAUSAL_LM",
    "masked_lm": "objectives.masked_lm:MASKED_LM",
    "passage_contrast": "objectives.passage_contrast:PASSAGE_CONTRAST",
    "span_corruption": "objectives.span_corruption:SPAN_CORRUPTION",
    "text_infilling": "objectives.text_infilling:TEXT_INFILLING",
}

TASKS = {
    "cola": "tasks.glue:COLA",
    "sst2": "tasks.glue:SST2",
    "mrpc": "tasks.glue:MRPC",
    "stsb": "tasks.glue:STSB",
    "qqp": "tasks.glue:QQP",
    "mnli": "tasks.glue:MNLI",
    "qnli": "tasks.glue:QNLI",
    "rte": "tasks.glue:RTE",
    "glue": "tasks.glue:SUITE",
    "sni": "tasks.sni:SNI",
    "classify": "tasks.classification:CLASSIFY",
    "regress": "tasks.classification:REGRESS",
    "seq2seq": "tasks.text_to_text:SEQ2SEQ",
    "tag": "tasks.tagging:TAG",
    "multilabel": "tasks.multilabel:MULTILABEL",
    "embed": "tasks.embedding:EMBED",
    "chat": "tasks.chat:CHAT",
}


def load_spec(place: str) -> Any:
    """Import the spec that an entry of these tables names, such as `optim.muon:MUON`."""
    module, _, name = place.partition(":")
    return getattr(import_module(f"shoestring.{module}"), name)
