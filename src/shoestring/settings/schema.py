"""Every setting, with its type, limits and meaning. docs/settings.md is generated from this file.

A default here is the last resort: recipes and the sizing rules replace many of them.
"""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from shoestring.errors import InputError
from shoestring.settings.architecture import FAMILIES, Architecture, Family, FamilySpec, Init
from shoestring.settings.designs import DESIGNS
from shoestring.settings.origin import Lora
from shoestring.settings.registry import OBJECTIVES, OPTIMIZERS, TASKS
from shoestring.settings.validators import (
    LARGEST,
    LARGEST_COUNT,
    SMALLEST,
    Below1,
    Budget,
    Count,
    CountOrZero,
    Interval,
    NonNegative,
    Paths,
    Positive,
    Rate,
    Section,
    Share,
    as_project,
    as_word,
    from_commas,
    from_percent,
    import_path,
    known_encoding,
    known_schedule,
    one_of,
    or_import_path,
    rising_from_zero,
    within,
)
from shoestring.utils.units import BUDGET_LIMITS, Amount, parse_interval

FORMAT_VERSION = 1
_SIZES = ("design", "width", "layers", "heads", "feed_forward", "dropout")
TOKENIZER_KINDS = ("bpe", "wordpiece", "unigram")
SMALLEST_VOCABULARY = 272  # every byte, and the reserved tokens
MOST_HEADS = 2**12
MOST_PROXY_TOKENS = int(BUDGET_LIMITS["tokens"][1])
_WIDEST = 2**17
_HIGHEST_RATE = 1e33  # optimizers multiply it a little further, and then need a float32
Rows = Annotated[int, within(1, 2**24)]


class ModelSettings(Section):
    design: Annotated[str, AfterValidator(one_of(DESIGNS))] = "qwen3"
    """The kind of network, named after the transformers class that it exports to."""
    size: Literal["scaled", "published"] = "scaled"
    """`scaled` to the budget, or `published`: model, batch, rates and warm-up as in the paper."""
    width: Annotated[int, Field(multiple_of=2), within(8, _WIDEST)] = 128
    """Channels of the residual stream: an even number."""
    layers: Annotated[int, within(1, 2**12)] = 2
    """Number of blocks; in an encoder-decoder, of each stack."""
    heads: Annotated[int, within(1, MOST_HEADS)] = 2
    """Attention heads."""
    head_width: Annotated[int, Field(multiple_of=2), within(2, _WIDEST)] | None = None
    """Channels of each head; `null` for an even share of the width."""
    feed_forward: Annotated[int, within(1, 8 * _WIDEST)] = 256
    """Hidden channels of each feed-forward layer."""
    embedding_width: Annotated[int, within(1, _WIDEST)] | None = None
    """Channels of the token table, in the `albert` and `minigpt` recipes."""
    spelling: bool = False
    """Subword embeddings: tokens spelt alike share part of a vector. Not where the head is tied."""
    induction: bool = False
    """Start with an [induction head](fast-path.md#copying), so that a decoder can copy at once."""
    pair_rows: Annotated[int, within(1, 2**32)] = 65_536
    """Rows of the table of token pairs, in the `gpt-max` recipe."""
    positions: Annotated[int, within(1, 2**32)] | None = None
    """Longest input of the exported model, if more than `data.length`."""
    window: Count | None = None
    """Farthest that a token attends, in `modernbert`; `null` for the whole row."""
    dropout: Below1 = 0.0
    """On the embedding and each block's outputs; in GPT-2, BERT and ALBERT also on attention."""
    init: Init = "speedrun"
    """The first weights: `speedrun`, `fan_in`, `t5`, `normal`, `gpt2` or `minigpt`."""
    config: str | None = None
    """A folder with a transformers `config.json`, to train that model from random weights."""
    module: Annotated[str, AfterValidator(import_path)] | None = None
    """The import path of [your own decoder](extending.md#your-own-model), from ids to logits."""
    implementation: Literal["fastest", "transformers"] = "fastest"
    """`fastest` runs a published model in our own layers if they are exact for it."""
    trust_remote_code: bool = False
    """Let transformers run the Python files that come with a published model."""

    @property
    def family(self) -> Family:
        return DESIGNS[self.design].family

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.head_width is None and self.width % (2 * self.heads):
            raise ValueError(
                f"model.width={self.width} does not split into model.heads={self.heads} heads of "
                "even width. Change one of them."
            )
        design = DESIGNS[self.design]
        if not design.free_head_width and self.head_width not in (None, self.width / self.heads):
            raise ValueError(f"{self.design} has no model.head_width of its own. Leave it out.")
        if self.embedding_width and not design.table_limit:
            raise ValueError(f"{self.design} has no model.embedding_width. Leave it out.")
        return self


class LoraSettings(Section):
    rank: Annotated[int, within(1, 2**12)] | None = None
    """Train only adapters of this rank, and any new head; `null` to train every weight."""
    alpha: Positive = 16.0
    """An adapter's product is multiplied by this over the rank."""
    dropout: Below1 = 0.0
    """On the adapters' inputs."""
    targets: Annotated[tuple[str, ...], BeforeValidator(from_commas)] = ()
    """Names of the layers to adapt, such as `q_proj,v_proj`; empty for every linear one."""

    def record(self) -> Lora | None:
        if self.rank is None:
            return None
        return Lora(rank=self.rank, alpha=self.alpha, dropout=self.dropout, targets=[*self.targets])


class ObjectiveSettings(Section):
    name: Annotated[str, AfterValidator(or_import_path(OBJECTIVES))] | None = None
    """One of the [objectives](recipes.md#objectives), or an import path; `null` for the usual."""
    rate: Rate = 0.15
    """Share of tokens that encoders and encoder-decoders have to restore."""
    short_rate: Rate | None = None
    """The same while rows are short; `null` follows `objective.rate`."""
    masking: Literal["tokens", "words", "ngrams"] = "tokens"
    """What an encoder's masks cover: single `tokens`, whole `words`, or `ngrams` of 1-3 words."""
    passage: Annotated[int, within(2, 2**16)] = 32
    """Tokens in each passage of `passage_contrast`."""
    scale: Positive = 5.0
    """What it multiplies cosines by. A higher one learns to tell single documents apart."""
    table_only: bool = False
    """It trains only the token table, many times faster. The blocks wait for fine-tuning."""
    sentence_order: bool = False
    """Also predict whether two runs of sentences were swapped. For `bert` and `albert`."""
    span: Annotated[float, within(1, 1e9)] = 3.0
    """Mean tokens in each of an encoder-decoder's corrupted spans."""
    rename: Share = 0.0
    """Share of a row's repeated rare tokens that a decoder sees [renamed](fast-path.md#copying)."""
    restart_every: Count | None = None
    """At every so many places, a decoder reads a paragraph's end as the start of a text."""


class TaskSettings(Section):
    name: Annotated[str, AfterValidator(one_of(TASKS))] | None = None
    """What `finetune --task` names. Its `--data` is `corpus`."""
    pair_field: str | None = None
    """The column with a second text; `null` to find it, or `none` if there is none."""
    label_field: str | None = None
    """The column with the target or tag, or several 0/1 columns as `a,b`; `null` to find it."""
    group_field: str | None = None
    """Rows with the same value in this column stay on one side of the split."""
    holdout: Rate = 0.1
    """Share of the rows held out when there is no `dev` file and no `valid`."""
    stratify: bool = True
    """Hold out that share of each class."""
    folds: Annotated[int, within(1, 20)] = 1
    """Folds to [cross-validate](baselines.md#few-labels) in instead; 1 for none."""
    probe: bool = False
    """Start a new head as a linear probe, fitted on the clock to the frozen model's features."""
    mask_rate: Below1 = 0.0
    """Share of an encoder's input tokens that are masked in training, as regularization."""
    overlap: NonNegative = 0.0
    """For pairs, the weight of a loss that teaches each token whether the other text has it too."""
    max_instances: Count | None = None
    """Most rows of each file of `sni` or of a zero-shot task; `null` for all. `sni` sets 100."""
    max_answer: Annotated[int, within(1, 2**20)] = 128
    """Most tokens in a target text, or a generated one. Unless given, it follows the data."""
    chat_template: str | None = None
    """For `chat`: `chatml`, or a Jinja file; `null` for the model's own, or ChatML for ours."""


class DataSettings(Section):
    vocab_size: Annotated[int, within(SMALLEST_VOCABULARY, 2**20)] = 8192
    """Most tokenizer entries. A small corpus may yield fewer."""
    length: Annotated[int, within(2, 2**24)] = 256
    """Tokens in a row, and so the model's context."""
    tokenizer: str = "bpe"
    """`bpe`, `wordpiece` or `unigram` to train one; or a file, folder or Hub name to use one."""
    spread: bool = False
    """In a short text, a word that stands in few parts counts for less in a small vocabulary."""
    text_field: str | None = None
    """The field or column with the text, such as `body` or `meta.body`; `null` to find it."""
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    """Of files without a byte order mark; `null` to detect it."""
    header: bool | None = None
    """Whether a table's first row names its columns; `null` to tell from its cells."""
    separator: str | None = None
    """What ends a document in plain text, such as `<|endoftext|>` or `\\n`; `detect` to find it."""
    example: Literal["line", "file"] = "line"
    """What makes one example of plain text, in `predict` and `embed`: a `line` or a `file`."""
    discovery: Literal["full", "basic"] = "full"
    """`basic` finds files [as release 0.1.0 did](text.md#runs-of-release-010), for its runs."""
    rules: Literal[1, 2] = 2
    """`1` reads, splits and scores data [as release 0.1.0 did](formats.md#older-runs)."""
    weights: Annotated[tuple[Positive, ...], BeforeValidator(from_commas)] = ()
    """Each corpus's share of the training tokens, such as `3,1`; empty to join them as they are."""
    order: Literal["random", "sentences", "separators", "length", "rare", "common"] = "random"
    """The order of rows: `random`, `sentences`, `separators`, `length`, `rare` or `common`."""
    max_bytes: Count | None = None
    """Most training text to tokenize, drawn from all over the corpus; `null` for all of it."""
    holdout: Annotated[
        float, BeforeValidator(from_percent), within(SMALLEST, 0.5, or_zero=True)
    ] = 0.05
    """Share of the text held out when there is no `valid`."""
    holdout_bytes: Count = 500_000
    """Most text held out in that way."""
    cache: str | None = None
    """Cache folder, if not `shoestring` under `XDG_CACHE_HOME` or `~/.cache`."""


class CleanSettings(Section):
    normalise: Literal["none", "nfkc", "ascii"] = "none"
    """`nfkc` lower-cases and tidies text inside the tokenizer; `ascii` also deletes all else."""
    max_tokens_per_character: Positive | None = None
    """Drop documents that need this many tokens per character or more; 0.25 suits English."""
    duplicates: bool = False
    """Drop every copy of a document but the first."""
    repeats: Annotated[int, within(48, 10_000)] | None = None
    """Cut out passages of this many bytes or more that came before; 75 is usual."""


class BatchSettings(Section):
    size: Rows = 1
    """Rows per update, at the end of any ramp."""
    micro: Count = 1
    """Rows per forward pass. It changes memory and speed, and the result only by rounding."""
    short_length: Count = 64
    """Early on, rows are folded into pieces of this length, or the next that divides them."""
    short_until: Share = 0.0
    """Progress at which rows return to full length."""
    length_ramp: bool = False
    """Until then, double the pieces' length at even intervals."""
    ramp_until: Share = 0.0
    """Progress at which the batch reaches `batch.size`."""
    ramp_step: Count = 1
    """Rows that it starts with, and grows by."""
    accumulation: Annotated[
        tuple[tuple[CountOrZero, Rows], ...], AfterValidator(rising_from_zero)
    ] = ()
    """Pairs of first update and parts, such as `[[0, 1], [500, 4]]`. The last is `batch.size`."""


class OptimizerSettings(Section):
    name: Annotated[str, AfterValidator(or_import_path(OPTIMIZERS))] = "adamw"
    """`adamw`, `adamwscale`, `adafactor`, `lamb`, `lion`, `sophia`, `muon`, or an import path."""
    lr: NonNegative = 1e-3
    """Peak rate of the block matrices. It scales every group."""
    embedding_scale: NonNegative = 1.0
    """Rate of the embedding, as a multiple of `optimizer.lr`."""
    head_scale: NonNegative = 1.0
    """Rate of the output head, likewise."""
    vector_scale: NonNegative = 1.0
    """Rate of norm weights and biases, likewise."""
    momentum: Below1 = 0.95
    """Muon's momentum."""
    rounds: Literal[3, 5] = 5
    """Of Muon's orthogonalisation."""
    tables: Literal["dense", "rows"] = "dense"
    """`rows` gives the embedding and head an Adam that steps only the rows in use."""
    table_beta2: Below1 = 0.99
    """Its decay of the mean squared gradient."""
    beta1: Below1 = 0.9
    """Decay of the mean gradient."""
    beta2: Below1 = 0.999
    """Decay of the mean squared gradient, of Lion's momentum, or of Sophia's curvature."""
    epsilon: Positive = 1e-8
    """The guard against division by zero."""
    weight_decay: NonNegative = 0.0
    """Each update shrinks matrices by this times their rate. Norms and biases are spared."""
    embedding_decay: NonNegative | None = None
    """The same for the embedding; `null` follows `optimizer.weight_decay`."""
    head_decay: NonNegative | None = None
    """The same for the output head."""
    no_decay: Paths = ()
    """Patterns for the names of further weights to spare, such as `*.attention.*`."""
    relative: bool = False
    """Lion and Sophia scale each step by the weight's own size, as AdamWScale does."""
    plain_undecayed: bool = False
    """LAMB does not scale the steps of weights that are spared decay."""
    rho: Positive = 0.04
    """How much curvature it takes for Sophia to shorten a step."""
    curvature_every: Count = 10
    """Updates between Sophia's curvature passes."""
    lookahead: CountOrZero = 0
    """Updates between Lookahead's pulls towards its slow weights; 6 is usual, and 0 is off."""
    lookahead_share: Annotated[float, within(1e-9, 1)] = 0.5
    """How far the slow weights move each time."""
    loss_scale: Annotated[float, within(1, 2**64)] = 2.0**16
    """The first loss scale, under fp16. It is halved at each overflow."""
    loss_scale_every: Count = 2000
    """Updates without an overflow, after which it is doubled."""
    clip: Positive | None = 1.0
    """Largest norm of the whole gradient; `null` for no limit."""

    @model_validator(mode="after")
    def _rates_fit(self) -> Self:
        for name in ("embedding_scale", "head_scale", "vector_scale"):
            if self.lr * getattr(self, name) > _HIGHEST_RATE:
                raise ValueError(
                    f"optimizer.lr times optimizer.{name} is above {_HIGHEST_RATE:g}. Lower one."
                )
        return self


class ScheduleSettings(Section):
    name: Annotated[str, AfterValidator(known_schedule)] = "trapezoid"
    """A [shape or a product of factors](recipes.md#schedules), or an import path."""
    warmup: Share = 0.0
    """Share of the budget in which the rate rises, or an amount such as `10steps`."""
    warmup_amount: Budget | None = None
    """Where such an amount is kept. It multiplies any schedule."""
    warmup_from_floor: bool = False
    """The warm-up starts from `schedule.floor`, not from zero."""
    plateau: Count | None = None
    """After this many evaluations in a row without a new best, the rate falls; `null` for never."""
    plateau_factor: Rate = 0.5
    """What each such fall multiplies it by."""
    cooldown: Share = 0.7
    """Share of the budget in which `trapezoid` and `inverse_root` fall to zero."""
    average: Share = 0.0
    """Share of the budget, at its end, whose weights are [averaged](sizing.md#averaging)."""
    teachers: Annotated[int, within(0, 64)] = 0
    """Decoders to train first, in turn, and to [distil](sizing.md#distilling) from."""
    floor: Share | None = None
    """Share of the peak that the rate ends at; `null` for the shape's own."""
    power: Positive = 1.0
    """Of `polynomial`."""
    steps: Count | None = None
    """Updates that the budget stands for, wherever updates are counted; `null` for real ones."""
    warmup_steps: Count = 1000
    """The warm-up of a product of factors."""
    decay_steps: Count = 100_000
    """Length of `cosine_decay` and `linear_decay`."""
    decay_every: Count = 20_000
    """Updates between the drops of `decay_every`."""
    decay_factor: Share = 0.5
    """What each drop multiplies the rate by."""


class DepthSettings(Section):
    policy: Annotated[str, AfterValidator(or_import_path(("fixed", "stack", "drop")))] = "fixed"
    """Which blocks run in an update: `fixed`, `stack`, `drop`, or an import path."""
    first: Count | None = None
    """The depth that stacking starts with; `null` for a quarter."""
    grow_at: Annotated[tuple[Share, ...], BeforeValidator(from_commas), Field(min_length=1)] = (
        0.125,
        0.3,
    )
    """Progress at which it grows. At the last, it reaches `model.layers`."""
    growth: Literal["double", "add"] = "double"
    """`double` copies the whole stack; `add` copies the top blocks, in even steps."""
    state: Literal["keep", "copy", "clear"] = "keep"
    """Optimizer state on growing: `keep` the old blocks', also `copy` it, or `clear` all."""
    gamma: Positive | None = None
    """How fast dropping sets in; `null` for 100 in encoders and 20 elsewhere."""


class SelectionSettings(Section):
    policy: Annotated[str, AfterValidator(or_import_path(("all", "backprop", "rho")))] = "all"
    """Which rows get a backward pass: `all`, `backprop`, `rho`, or an import path."""
    beta: Annotated[float, within(SMALLEST, 20, or_zero=True)] = 1.0
    """`backprop` keeps 1/(1 + beta) of the rows, or far fewer while the loss falls fast."""
    pool: Annotated[float, within(1, 100)] = 2.0
    """`rho` scores this many rows for each that it keeps."""
    proxy_tokens: Annotated[int, within(1, MOST_PROXY_TOKENS)] | None = None
    """The budget of its proxy model; `null` for half of what the run is forecast to read."""
    free: bool = False
    """Do not charge for scoring the candidates, as an ablation."""


class SoftmaxSettings(Section):
    sampled_until: Share = 0.0
    """Progress until which training scores only a sample of the vocabulary."""
    group: Count | None = None
    """Most targets that share one sample; `null` for all those of an update."""
    negatives: Count = 256
    """Expected number of ids drawn at random, besides those targets."""


class EvalSettings(Section):
    enabled: bool = True
    """`false` switches off all evaluation during and after training."""
    every: Interval | None = parse_interval("25%")
    """Interval, as a budget or a percentage; `null` for the end only."""
    batch: Count = 8
    """Windows per forward pass."""
    rate: Rate = 0.15
    """Share of held-out tokens that encoders and encoder-decoders have to restore."""
    part: Literal["all", "even", "odd"] = "all"
    """Which held-out windows to score. A rate search and the final score take a half each."""
    interim_examples: Count = 64
    """Most windows scored at each interval."""
    max_examples: Count | None = None
    """Most windows scored by any evaluation; `null` for all."""


class CheckpointSettings(Section):
    enabled: bool = True
    """`false` saves only on request or interruption, which rules out roll-backs and `--extend`."""
    every: Interval | None = None
    """Interval, as a budget or a percentage; `null` for as often as 1% of the time allows."""
    keep: Annotated[int, within(2, LARGEST_COUNT)] | Literal["all"] | None = None
    """How many of the latest to keep, or `all`; `null` for 3, and for one once the run is over."""
    keep_best: bool = False
    """Also keep the one with the best score in the evaluations along the way."""
    export_best: bool = True
    """Export that one, if the last weights [score clearly worse](recovery.md#overfitting)."""


class RecoverySettings(Section):
    policy: Literal["skip_then_rollback", "skip", "rollback", "stop"] = "skip_then_rollback"
    """What to do about NaNs and spikes: `skip`, `rollback`, `stop` or `skip_then_rollback`."""
    max_skips: CountOrZero = 3
    """Most updates skipped in a row."""
    max_rollbacks: CountOrZero = 5
    """Most roll-backs. Every 1,000 good updates in between earn one back."""
    spike: Positive | None = 8.0
    """Standard deviations above its running mean that make a loss a spike; `null` for never."""
    stop_above: Annotated[float, within(-LARGEST, LARGEST)] | None = None
    """Stop early if the running mean of the training loss is above this."""
    stop_after: Share = 0.125
    """Progress from which `recovery.stop_above` applies."""


class ParallelSettings(Section):
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With several processes, `ddp` keeps the whole model in each, and `fsdp` a share."""
    compress: Literal["none", "fp16", "bf16"] = "none"
    """The type that gradients are exchanged in, if not float32."""
    timeout: Annotated[float, within(0.001, 1e9)] = 600.0
    """Seconds of silence after which another process counts as lost."""
    recompute: bool = False
    """Activation checkpointing: run each block twice, to save memory."""
    rate_scaling: Literal["none", "sqrt", "linear"] = "none"
    """Multiply every rate by `parallel.processes` (`linear`), or by its root (`sqrt`)."""
    processes: Annotated[int, within(1, 2**20)] | None = None
    """For that alone; `null` for the number that the run began with."""


class LogSettings(Section):
    csv: bool = False
    """Also write `metrics.csv` in the run folder."""
    tensorboard: bool = False
    """Also write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: Annotated[str | None, BeforeValidator(as_project)] = None
    """A Weights & Biases project to report to; `true` for one named shoestring."""
    every: Interval | None = parse_interval("5%")
    """Interval of weight norms, step times and histograms, as a budget or a percentage."""
    gradients_every: Interval | None = None
    """Another interval for the gradients' histograms and copies; `null` for the same."""
    micro_batches: bool = False
    """Give Python observers an event for each micro-batch. It makes a GPU wait for each."""
    histograms: bool = False
    """At that interval, add a histogram of each weight and of its gradient."""
    tensors: bool = False
    """At that interval, give Python observers copies of the weights and gradients."""
    samples: Interval | None = None
    """Interval of generated samples, which go to the terminal and `metrics.jsonl`."""
    prompt: str | None = None
    """What the samples start from."""
    observers: Annotated[Paths, AfterValidator(lambda paths: (*map(import_path, paths),))] = ()
    """Import paths of your own observers."""
    share_samples: bool = False
    """Send the samples to TensorBoard and Weights & Biases too. They can quote your text."""


class Settings(Section):
    version: Annotated[int, within(1, FORMAT_VERSION)] = FORMAT_VERSION
    """Format version of a settings file."""
    recipe: str = "gpt"
    """The presets to start from."""
    corpus: Paths = ()
    """Files, folders or globs to train on."""
    valid: Paths = ()
    """Files, folders or globs to validate on."""
    from_model: str | None = None
    """A model for continued pretraining, with its tokenizer: what `--from` names."""
    budget: Budget | None = None
    """Compute to spend."""
    prices: str | None = None
    """A price file, or `t5` or `bert`, which makes a time budget one of reference time."""
    max_steps: Count | None = None
    """End after this many updates, even with budget left."""
    seed: CountOrZero = 0
    """Decides the first weights, the order of rows and every other draw."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Type of matrix products in training. `auto`: `bf16` where native, else `fp16` on CUDA."""
    compile: Annotated[Literal["auto", "true", "false"], BeforeValidator(as_word)] = "auto"
    """`auto` compiles for runs of 90 s or more, except on a CPU with our kernels."""
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    task: TaskSettings = TaskSettings()
    data: DataSettings = DataSettings()
    clean: CleanSettings = CleanSettings()
    batch: BatchSettings = BatchSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    depth: DepthSettings = DepthSettings()
    selection: SelectionSettings = SelectionSettings()
    softmax: SoftmaxSettings = SoftmaxSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    recovery: RecoverySettings = RecoverySettings()
    parallel: ParallelSettings = ParallelSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        model, ordering = self.model, self.objective.sentence_order
        if ordering and not DESIGNS[model.design].sentence_order:
            raise ValueError("objective.sentence_order needs a bert or an albert. Leave it out.")
        if model.induction and not DESIGNS[model.design].has("qk_norm"):
            raise ValueError("model.induction is for the recipes gpt and gpt-max. Leave it out.")
        if sum(map(bool, (model.config, model.module, self.from_model))) > 1:
            raise ValueError("model.config, model.module and --from each name a model. Give one.")
        if self.depth.policy == "stack" and self.from_model:
            raise ValueError(
                "depth.policy=stack would overwrite a trained model's blocks. Leave it out."
            )
        if self.task.name and (self.selection.policy != "all" or self.prices):
            raise ValueError("selection.policy and prices are for pretraining. Leave them out.")
        if self.selection.policy == "rho" and self.data.order != "random":
            raise ValueError("selection.policy=rho needs data.order=random. Leave one out.")
        if self.schedule.teachers and (obstacle := self.obstacle_to_teachers()):
            raise ValueError(f"schedule.teachers does not go with {obstacle}. Leave one out.")
        if self.prices and self.budget and self.budget.unit != "seconds":
            raise ValueError("prices goes with a budget of time, such as 10m. Change the budget.")
        least = 5 if ordering else model.family_spec.shortest_row
        if self.data.length < least:
            raise ValueError(f"data.length must be {least} or more, to hold the special tokens.")
        return self

    def obstacle_to_teachers(self) -> str | None:
        """Name the setting, if any, that rules out training teachers and distilling them."""
        obstacles = {
            "a trained model": self.from_model,
            "model.config": self.model.config,
            "model.module": self.model.module,
            "a model that is no decoder": self.model.family != "decoder",
            "objective.name": ":" in (self.objective.name or ""),
            "optimizer.name": ":" in self.optimizer.name or self.optimizer.name == "sophia",
            "schedule.name": self.schedule.name != "trapezoid",
            "schedule.warmup_amount": self.schedule.warmup_amount,
            "schedule.plateau": self.schedule.plateau,
            "depth.policy": self.depth.policy != "fixed",
            "selection.policy": self.selection.policy != "all",
            "recovery.stop_above": self.recovery.stop_above is not None,
            "prices": self.prices,
        }
        return next((name for name, is_set in obstacles.items() if is_set), None)

    def architecture(self, vocab_size: int | None = None) -> Architecture:
        """Of a fresh model."""
        model, ordering = self.model, self.objective.sentence_order
        design = DESIGNS[model.design]
        switches = {
            "embedding_norm": "folded" if model.init == "speedrun" else None,
            "embedding_width": (model.embedding_width or model.width)
            if design.table_limit
            else None,
            "decoder_layers": model.layers if model.family_spec.has_decoder else 0,
            "spelling": not design.has("tied") and model.spelling,
            "induction": model.induction,
            "hashed_dropout": model.dropout > 0 and self.data.rules > 1,
            "pair_rows": model.pair_rows if design.bigrams else 0,
            "window": model.window if design.sliding_window else None,
            "pooler": ordering,
            "order_head": ordering,
            "lora": self.lora.record(),
            **design.switches,
        }
        if switches.get("tied") and switches["embedding_norm"] == "folded":
            switches["embedding_norm"] = None  # folding would untie the table
        sizes = {
            "vocab_size": vocab_size or self.data.vocab_size,
            "length": max(self.data.length, model.positions or 0),
            "head_width": model.head_width or model.width // model.heads,
            **{name: getattr(model, name) for name in _SIZES},
        }
        return Architecture.from_flat(sizes | switches)

    def required_budget(self) -> Amount:
        if self.budget is None:
            raise InputError("There is no budget. Give one, such as --budget 10m.")
        return self.budget
