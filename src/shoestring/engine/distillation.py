"""Training several models in turn, and distilling them into the last (Hinton et al., 2015).

On a short text one model soon has nothing more to learn. Several of them err in different ways,
so their mean predicts new text better than any one does, and a student can learn that mean.
Each goes on from the weights of the one before (Huang et al., 2017): back at the peak rate,
weight decay soon makes it another model.
"""

from dataclasses import replace

from torch import Tensor

from shoestring.budget.stages import STUDENT_FLOPS, stage_at
from shoestring.engine.step import StepResult, TrainStep
from shoestring.events import UpdatePlan
from shoestring.models.init import model_from_weights
from shoestring.models.layers import Dropout
from shoestring.models.transformer import Transformer
from shoestring.objectives.causal_lm import CausalLM
from shoestring.protocols import Examples
from shoestring.records import MethodSummary
from shoestring.settings.schema import Settings
from shoestring.store.gather import unshard
from shoestring.store.state import StepState

_STUDENT_DECAY = 0.3  # of the teachers' weight decay
_LOGITS = 2**21  # in one pass of a student, or more where the device takes more


class WithDistillation:
    """Keeps each stage's model as a teacher. In the last stage they teach, an update each."""

    def __init__(self, core: TrainStep, settings: Settings) -> None:
        assert isinstance(core.module, CausalLM)  # the settings allow no teachers elsewhere
        self.core = core
        self._objective = core.module
        self._settings = settings
        self._stage = 0
        self._teachers: list[Transformer] = []

    def __call__(self, examples: Examples, cursor: int, plan: UpdatePlan) -> StepResult:
        stage = stage_at(self._settings.schedule, plan.progress)
        if stage.number > self._stage:
            self._stage = stage.number
            self._keep_as_teacher()
        if not stage.is_student:
            return self.core(examples, cursor, plan)
        teacher = self._teachers[plan.step % len(self._teachers)]
        self._relax_regularization()
        with self._objective.taught_by(teacher):
            result = self.core(examples, cursor, replace(plan, micro=self._rows_per_pass(plan)))
        flops = result.bill.flops * STUDENT_FLOPS
        return result._replace(bill=replace(result.bill, flops=flops))

    def _keep_as_teacher(self) -> None:
        """End a stage: average its weights, and keep a frozen copy of them."""
        self.core.average.replace_weights()
        weights = unshard(self._objective.model.state_dict(), self.core.group, everywhere=True)
        self._teachers.append(self._freeze(weights))
        self.core.guard.forget_losses()

    def _freeze(self, weights: dict[str, Tensor]) -> Transformer:
        """Return a model with a copy of these weights, which takes no gradients."""
        device = self.core.hardware.device
        copies = {name: weight.to(device, copy=True) for name, weight in weights.items()}
        return model_from_weights(self._objective.model.config, copies).requires_grad_(False)

    def _relax_regularization(self) -> None:
        """Lower the weight decay and drop the dropout, since a student cannot memorize the text."""
        self.core.optimizers.scale_weight_decay(_STUDENT_DECAY)
        for layer in self._objective.modules():
            if isinstance(layer, Dropout):
                layer.p = 0.0

    def _rows_per_pass(self, plan: UpdatePlan) -> int:
        """Return fewer rows than usual, since two models' logits are held at once."""
        logits_per_row = self._settings.data.length * self._objective.model.config.vocab_size
        fitting = max(_LOGITS, self.core.hardware.backend.logits_per_chunk) // logits_per_row
        return max(1, min(plan.micro, fitting))

    def summary(self) -> MethodSummary:
        return {}

    def state_dict(self) -> StepState:
        state = self.core.state_dict()
        state["methods"]["stage"] = self._stage
        state["methods"]["teachers"] = [teacher.state_dict() for teacher in self._teachers]
        return state

    def load_state_dict(self, state: StepState) -> None:
        self.core.load_state_dict(state)
        self._stage = state["methods"]["stage"]
        self._teachers = [self._freeze(weights) for weights in state["methods"]["teachers"]]
