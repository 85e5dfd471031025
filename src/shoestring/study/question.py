"""What the user asks of a comparison."""

import json
from dataclasses import asdict, dataclass, replace

from shoestring.settings.keys import Flat


@dataclass(frozen=True)
class Question:
    """All that the user asked. The same question again goes on in the same folder."""

    given: Flat
    variants: dict[str, Flat]
    budgets: list[str]  # from the smallest
    seeds: list[int]
    search: int  # rates to try for each variant
    tuning: Flat | None  # settings of a fine-tuning run, whose score is then the measure
    scoring: Flat | None = None  # or those of a zero-shot task

    @property
    def task(self) -> str | None:
        return (self.tuning or self.scoring or {}).get("task.name")

    def first_difference(self, other: "Question") -> str | None:
        """Name the first part in which two questions differ, if there is one."""
        for name, value in asdict(self).items():
            ignores_order = name != "variants"  # whose first is the baseline
            ours = json.dumps(value, sort_keys=ignores_order)
            theirs = json.dumps(getattr(other, name), sort_keys=ignores_order)
            if ours != theirs:
                return "settings" if name == "given" else name
        return None

    def narrowed_to(self, earlier: "Question") -> "Question":
        """Return the question without the seeds, variants and budgets that `earlier` lacks."""
        baseline = next(iter(self.variants))
        kept = [name for name in earlier.variants if name in self.variants]
        return replace(
            self,
            given=self.given | {"budget": earlier.given["budget"]},  # which is the largest
            variants={name: self.variants[name] for name in (baseline, *kept)},
            budgets=[budget for budget in self.budgets if budget in earlier.budgets],
            seeds=self.seeds[: len(earlier.seeds)],
        )

    def following(self, earlier: "Question") -> "Question":
        """Return the question with `earlier`'s variants first, so that each keeps its number."""
        return replace(self, variants=earlier.variants | self.variants)
