"""Every setting, with its type, limits and meaning. docs/settings.md is generated from this file.

A default here is the last resort: recipes and the sizing rules replace many of them.
"""

from typing import Annotated, Any, Literal, Self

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
    ImportPath,
    ImportPaths,
    Interval,
    NonNegative,
    Paths,
    Positive,
    Rate,
    Section,
    Share,
    check_accumulation,
    check_encoding,
    check_schedule,
    is_import_path,
    name_wandb_project,
    one_of,
    one_of_or_import_path,
    parse_percent,
    spell_boolean,
    split_at_commas,
    within,
)
from shoestring.utils.units import BUDGET_LIMITS, Amount, parse_interval

FORMAT_VERSION = 1
# The settings that most users need. The settings page leads with them.
MOST_USED = (
    "device",
    "precision",
    "data.text_field",
    "task.label_field",
    "task.pair_field",
    "data.length",
    "model.width",
    "model.layers",
    "batch.size",
    "optimizer.lr",
    "lora.rank",
    "eval.every",
)
TOKENIZER_KINDS = ("bpe", "wordpiece", "unigram")
SMALLEST_VOCABULARY = 272  # every byte, and the reserved tokens
LARGEST_VOCABULARY = 2**20
MOST_HEADS = 2**12
MOST_PROXY_TOKENS = int(BUDGET_LIMITS["tokens"][1])
_WIDEST = 2**17
_HIGHEST_RATE = 1e33  # optimizers multiply it a little further, and then need a float32
_SHORTEST_PAIR = 5  # tokens: three special ones, and one for each run of sentences
Rows = Annotated[int, within(1, 2**24)]


class ModelSettings(Section):
    """The network: its design, its sizes and its first weights."""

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
    """Start a decoder with an [induction head](architecture.md#copying), so it copies at once."""
    pair_rows: Annotated[int, within(1, 2**32)] = 65_536
    """Rows of the table of token pairs, in the `gpt-max` recipe."""
    positions: Annotated[int, within(1, 2**32)] | None = None
    """Longest input of the exported model, if more than `data.length`."""
    window: Count | None = None
    """Farthest that a token attends, in `modernbert`; `null` for the whole row."""
    dropout: Below1 = 0.0
    """Dropout on the embedding and each block's outputs; in GPT-2 and BERTs, on attention too."""
    init: Init = "speedrun"
    """The first weights: `speedrun`, `fan_in`, `local`, `t5`, `normal`, `gpt2` or `minigpt`."""
    config: str | None = None
    """A folder with a transformers `config.json`, to train that model from random weights."""
    module: ImportPath | None = None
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

    @property
    def channels_per_head(self) -> int:
        """Return `head_width` or, where that is null, an even share of the width."""
        return self.head_width or self.width // self.heads

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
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
    """Low-rank adapters, which are trained in place of a model's own weights."""

    rank: Annotated[int, within(1, 2**12)] | None = None
    """Train only adapters of this rank, and any new head; `null` to train every weight."""
    alpha: Positive = 16.0
    """An adapter's product is multiplied by this over the rank."""
    dropout: Below1 = 0.0
    """Dropout on the adapters' inputs."""
    targets: Annotated[tuple[str, ...], BeforeValidator(split_at_commas)] = ()
    """Names of the layers to adapt, such as `q_proj,v_proj`; empty for every linear one."""

    def record(self) -> Lora | None:
        """Return the adapters' description for an `Architecture`, or None without LoRA."""
        if self.rank is None:
            return None
        targets = list(self.targets)
        return Lora(rank=self.rank, alpha=self.alpha, dropout=self.dropout, targets=targets)


class ObjectiveSettings(Section):
    """What pretraining predicts."""

    name: Annotated[str, AfterValidator(one_of_or_import_path(OBJECTIVES))] | None = None
    """An [objective](pretraining.md#objectives) or an import path; `null` for the model's usual."""
    rate: Rate = 0.15
    """Share of tokens that encoders and encoder-decoders have to restore."""
    short_rate: Rate | None = None
    """Share of tokens to restore while rows are short; `null` follows `objective.rate`."""
    masking: Literal["tokens", "words", "ngrams"] = "tokens"
    """What an encoder's masks cover: single `tokens`, whole `words`, or `ngrams` of 1-3 words."""
    passage: Annotated[int, within(2, 2**16)] = 32
    """Tokens in each passage of `passage_contrast`."""
    scale: Positive = 5.0
    """What `passage_contrast` multiplies cosines by. More tells single documents apart."""
    table_only: bool = False
    """`passage_contrast` trains only the token table, which is many times faster."""
    sentence_order: bool = False
    """Also predict whether two runs of sentences were swapped. For `bert` and `albert`."""
    span: Annotated[float, within(1, 1e9)] = 3.0
    """Mean tokens in each of an encoder-decoder's corrupted spans."""
    rename: Share = 0.0
    """Share of repeated rare tokens that a decoder sees [renamed](architecture.md#copying)."""
    restart_every: Count | None = None
    """At every so many places, a decoder reads a paragraph's end as the start of a text."""


class TaskSettings(Section):
    """What fine-tuning learns, and from which columns."""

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
    """Hold out the same share of each class."""
    folds: Annotated[int, within(1, 20)] = 1
    """Folds to [cross-validate](fine-tuning.md#few-labels) in instead; 1 for none."""
    probe: bool = False
    """Fit a new head to the frozen model first, on the clock. Published encoders do by default."""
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
    """How text is read, split and tokenized."""

    vocab_size: Annotated[int, within(SMALLEST_VOCABULARY, LARGEST_VOCABULARY)] = 8192
    """Most tokenizer entries. A small corpus may yield fewer."""
    length: Annotated[int, within(2, 2**24)] = 256
    """Tokens in a row, and so the model's context."""
    tokenizer: str = "bpe"
    """`bpe`, `wordpiece` or `unigram` to train one; or a file, folder or Hub name to use one."""
    spread: bool = False
    """In a short text, a word that stands in few parts counts for less in a small vocabulary."""
    text_field: str | None = None
    """The field or column with the text, such as `body` or `meta.body`; `null` to find it."""
    encoding: Annotated[str, AfterValidator(check_encoding)] | None = None
    """The text encoding of files without a byte order mark; `null` to detect it."""
    header: bool | None = None
    """Whether a table's first row names its columns; `null` to tell from its cells."""
    separator: str | None = None
    """What ends a document in plain text, such as `<|endoftext|>` or `\\n`; `detect` to find it."""
    example: Literal["line", "file"] = "line"
    """What makes one example of plain text, in `predict` and `embed`: a `line` or a `file`."""
    discovery: Literal["full", "basic"] = "full"
    """`basic` finds files [as release 0.1.0 did](formats.md#older-runs), for its runs."""
    rules: Literal[1, 2] = 2
    """`1` reads, splits and scores data [as release 0.1.0 did](formats.md#older-runs)."""
    weights: Annotated[tuple[Positive, ...], BeforeValidator(split_at_commas)] = ()
    """Each corpus's share of the training tokens, such as `3,1`; empty to join them as they are."""
    order: Literal["random", "sentences", "separators", "length", "rare", "common"] = "random"
    """The order of rows: `random`, `sentences`, `separators`, `length`, `rare` or `common`."""
    max_bytes: Count | None = None
    """Most training text to tokenize, drawn from all over the corpus; `null` for all of it."""
    holdout: Annotated[
        float, BeforeValidator(parse_percent), within(SMALLEST, 0.5, or_zero=True)
    ] = 0.05
    """Share of the text held out when there is no `valid`."""
    holdout_bytes: Count = 500_000
    """Most bytes of text held out when there is no `valid`."""
    cache: str | None = None
    """Cache folder, if not `shoestring` under `XDG_CACHE_HOME` or `~/.cache`."""


class CleanSettings(Section):
    """What is removed from a corpus before it is tokenized."""

    normalise: Literal["none", "nfkc", "ascii"] = "none"
    """`nfkc` lower-cases and tidies text inside the tokenizer; `ascii` also deletes all else."""
    max_tokens_per_character: Positive | None = None
    """Drop documents that need this many tokens per character or more; 0.25 suits English."""
    duplicates: bool = False
    """Drop every copy of a document but the first."""
    repeats: Annotated[int, within(48, 10_000)] | None = None
    """Cut out passages of this many bytes or more that came before; 75 is usual."""


class BatchSettings(Section):
    """The number and length of the rows in an update."""

    size: Rows = 1
    """Rows per update, at the end of any ramp."""
    micro: Count = 1
    """Rows per forward pass. It changes memory and speed, and the result only by rounding."""
    short_length: Count = 64
    """Early on, rows are folded into pieces of this length, or the next that divides them."""
    short_until: Share = 0.0
    """Progress at which rows return to full length."""
    length_ramp: bool = False
    """Until `batch.short_until`, double the length of short rows at even intervals."""
    ramp_until: Share = 0.0
    """Progress at which the batch reaches `batch.size`."""
    ramp_step: Count = 1
    """Rows that a growing batch starts with, and grows by."""
    accumulation: Annotated[
        tuple[tuple[CountOrZero, Rows], ...], AfterValidator(check_accumulation)
    ] = ()
    """Pairs of first update and parts, such as `[[0, 1], [500, 4]]`. The last is `batch.size`."""


class OptimizerSettings(Section):
    """The optimizer, its rates and its weight decay."""

    name: Annotated[str, AfterValidator(one_of_or_import_path(OPTIMIZERS))] = "adamw"
    """`adamw`, `adamwscale`, `adafactor`, `lamb`, `lion`, `sophia`, `muon`, or an import path."""
    lr: NonNegative = 1e-3
    """Peak rate of the block matrices. It scales every group."""
    embedding_scale: NonNegative = 1.0
    """Rate of the embedding, as a multiple of `optimizer.lr`."""
    head_scale: NonNegative = 1.0
    """Rate of the output head, as a multiple of `optimizer.lr`."""
    vector_scale: NonNegative = 1.0
    """Rate of norm weights and biases, as a multiple of `optimizer.lr`."""
    momentum: Below1 = 0.95
    """Muon's momentum."""
    rounds: Literal[3, 5] = 5
    """Newton-Schulz iterations in Muon's orthogonalisation."""
    tables: Literal["dense", "rows"] = "dense"
    """`rows` gives the embedding and head an Adam that steps only the rows in use."""
    table_beta2: Below1 = 0.99
    """Decay of the mean squared gradient, in the Adam of `optimizer.tables=rows`."""
    beta1: Below1 = 0.9
    """Decay of the mean gradient."""
    beta2: Below1 = 0.999
    """Decay of the mean squared gradient, of Lion's momentum, or of Sophia's curvature."""
    epsilon: Positive = 1e-8
    """The guard against division by zero."""
    weight_decay: NonNegative = 0.0
    """Each update shrinks matrices by this times their rate. Norms and biases are spared."""
    embedding_decay: NonNegative | None = None
    """Weight decay of the embedding; `null` follows `optimizer.weight_decay`."""
    head_decay: NonNegative | None = None
    """Weight decay of the output head; `null` follows `optimizer.weight_decay`."""
    no_decay: Paths = ()
    """Name patterns of further weights that get no decay, such as `*.attention.*`."""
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
    """Share of the way that Lookahead's slow weights move at each pull."""
    loss_scale: Annotated[float, within(1, 2**64)] = 2.0**16
    """The first loss scale, under fp16. It is halved at each overflow."""
    loss_scale_every: Count = 2000
    """Updates without an overflow, after which the loss scale is doubled."""
    clip: Positive | None = 1.0
    """Largest norm of the whole gradient; `null` for no limit."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        for name in ("embedding_scale", "head_scale", "vector_scale"):
            if self.lr * getattr(self, name) > _HIGHEST_RATE:
                raise ValueError(
                    f"optimizer.lr times optimizer.{name} is above {_HIGHEST_RATE:g}. Lower one."
                )
        return self


class ScheduleSettings(Section):
    """How the learning rate changes over a run."""

    name: Annotated[str, AfterValidator(check_schedule)] = "trapezoid"
    """A [shape or a product of factors](pretraining.md#schedules), or an import path."""
    warmup: Share = 0.0
    """Share of the budget in which the rate rises, or an amount such as `10steps`."""
    warmup_amount: Budget | None = None
    """A warm-up given as an amount, such as `10steps`. It multiplies any schedule."""
    warmup_from_floor: bool = False
    """The warm-up starts from `schedule.floor`, not from zero."""
    plateau: Count | None = None
    """After this many evaluations in a row without a new best, the rate falls; `null` for never."""
    plateau_factor: Rate = 0.5
    """What the rate is multiplied by after each plateau."""
    cooldown: Share = 0.7
    """Share of the budget in which `trapezoid` and `inverse_root` fall to zero."""
    average: Share = 0.0
    """Share of the budget, at its end, whose weights are [averaged](sizing.md#averaging)."""
    teachers: Annotated[int, within(0, 64)] = 0
    """Decoders to train first, in turn, and to [distil](sizing.md#distilling) from."""
    floor: Share | None = None
    """Share of the peak that the rate ends at; `null` for the shape's own."""
    power: Positive = 1.0
    """The exponent of the `polynomial` schedule."""
    steps: Count | None = None
    """Updates that the budget stands for, wherever updates are counted; `null` for real ones."""
    warmup_steps: Count = 1000
    """Updates of warm-up, in a schedule that is a product of factors."""
    decay_steps: Count = 100_000
    """Length of `cosine_decay` and `linear_decay`."""
    decay_every: Count = 20_000
    """Updates between the drops of `decay_every`."""
    decay_factor: Share = 0.5
    """What each drop of `decay_every` multiplies the rate by."""


class DepthSettings(Section):
    """Which blocks run in each update."""

    policy: Annotated[str, AfterValidator(one_of_or_import_path(("fixed", "stack", "drop")))] = (
        "fixed"
    )
    """Which blocks run in an update: `fixed`, `stack`, `drop`, or an import path."""
    first: Count | None = None
    """The depth that stacking starts with; `null` for a quarter."""
    grow_at: Annotated[tuple[Share, ...], BeforeValidator(split_at_commas), Field(min_length=1)] = (
        0.125,
        0.3,
    )
    """Progress at which the stack grows. At the last, it reaches `model.layers`."""
    growth: Literal["double", "add"] = "double"
    """`double` copies the whole stack; `add` copies the top blocks, in even steps."""
    state: Literal["keep", "copy", "clear"] = "keep"
    """Optimizer state on growing: `keep` the old blocks', also `copy` it, or `clear` all."""
    gamma: Positive | None = None
    """How fast dropping sets in; `null` for 100 in encoders and 20 elsewhere."""


class SelectionSettings(Section):
    """Which rows are trained on."""

    policy: Annotated[str, AfterValidator(one_of_or_import_path(("all", "backprop", "rho")))] = (
        "all"
    )
    """Which rows get a backward pass: `all`, `backprop`, `rho`, or an import path."""
    beta: Annotated[float, within(SMALLEST, 20, or_zero=True)] = 1.0
    """`backprop` keeps 1/(1 + beta) of the rows, or far fewer while the loss falls fast."""
    pool: Annotated[float, within(1, 100)] = 2.0
    """`rho` scores this many rows for each that it keeps."""
    proxy_tokens: Annotated[int, within(1, MOST_PROXY_TOKENS)] | None = None
    """The budget of `rho`'s proxy model; `null` for half of what the run is forecast to read."""
    free: bool = False
    """Do not charge for scoring the candidates, as an ablation."""


class SoftmaxSettings(Section):
    """The sampled softmax, which scores only part of the vocabulary."""

    sampled_until: Share = 0.0
    """Progress until which training scores only a sample of the vocabulary."""
    group: Count | None = None
    """Most targets that share one sample; `null` for all those of an update."""
    negatives: Count = 256
    """Expected number of ids drawn at random, besides a group's targets."""


class EvalSettings(Section):
    """Scoring on held-out data."""

    enabled: bool = True
    """`false` switches off all evaluation during and after training."""
    every: Interval | None = parse_interval("25%")
    """Interval of evaluations, as a budget or a percentage; `null` for the end only."""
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
    """When checkpoints are saved, and which are kept."""

    enabled: bool = True
    """`false` saves only on request or interruption, which rules out roll-backs and `--extend`."""
    every: Interval | None = None
    """Interval of saves, as a budget or a percentage; `null` to spend 1% of the time on them."""
    keep: Annotated[int, within(2, LARGEST_COUNT)] | Literal["all"] | None = None
    """How many checkpoints to keep, or `all`; `null` for 3, and for one once the run is over."""
    keep_best: bool = False
    """Also keep the checkpoint with the best score in the evaluations along the way."""
    export_best: bool = True
    """Export the best checkpoint if the last [scores clearly worse](recovery.md#overfitting)."""


class RecoverySettings(Section):
    """What happens when the loss spikes or is not finite."""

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
    """How several processes share a run."""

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
    """The processes that `parallel.rate_scaling` counts; `null` for those at the run's start."""


class LogSettings(Section):
    """What is reported during a run, and where."""

    csv: bool = False
    """Also write `metrics.csv` in the run folder."""
    tensorboard: bool = False
    """Also write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: Annotated[str | None, BeforeValidator(name_wandb_project)] = None
    """A Weights & Biases project to report to; `true` for one named shoestring."""
    every: Interval | None = parse_interval("5%")
    """Interval of weight norms, step times and histograms, as a budget or a percentage."""
    gradients_every: Interval | None = None
    """Another interval for the gradients' histograms and copies; `null` for `log.every`."""
    micro_batches: bool = False
    """Give Python observers an event for each micro-batch. It makes a GPU wait for each."""
    histograms: bool = False
    """At each `log.every`, add a histogram of each weight and of its gradient."""
    tensors: bool = False
    """At each `log.every`, give Python observers copies of the weights and gradients."""
    samples: Interval | None = None
    """Interval of generated samples, which go to the terminal and `metrics.jsonl`."""
    prompt: str | None = None
    """The text that generated samples start from."""
    observers: ImportPaths = ()
    """Import paths of your own observers."""
    share_samples: bool = False
    """Send the samples to TensorBoard and Weights & Biases too. They can quote your text."""


class Settings(Section):
    """All the settings of a command."""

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
    compile: Annotated[Literal["auto", "true", "false"], BeforeValidator(spell_boolean)] = "auto"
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
    def _check_combinations(self) -> Self:
        model = self.model
        if self.objective.sentence_order and not DESIGNS[model.design].sentence_order:
            raise ValueError("objective.sentence_order needs a bert or an albert. Leave it out.")
        if model.induction and not DESIGNS[model.design].has("qk_norm"):
            raise ValueError("model.induction is for the recipes gpt and gpt-max. Leave it out.")
        named_models = [name for name in (model.config, model.module, self.from_model) if name]
        if len(named_models) > 1:
            raise ValueError("model.config, model.module and --from each name a model. Give one.")
        if self.depth.policy == "stack" and self.from_model:
            raise ValueError(
                "depth.policy=stack would overwrite a trained model's blocks. Leave it out."
            )
        if self.task.name and (self.selection.policy != "all" or self.prices):
            raise ValueError("selection.policy and prices are for pretraining. Leave them out.")
        if self.selection.policy == "rho" and self.data.order != "random":
            raise ValueError("selection.policy=rho needs data.order=random. Leave one out.")
        if self.schedule.teachers and (obstacle := self.find_obstacle_to_teachers()):
            raise ValueError(f"schedule.teachers does not go with {obstacle}. Leave one out.")
        if self.prices and self.budget and self.budget.unit != "seconds":
            raise ValueError("prices goes with a budget of time, such as 10m. Change the budget.")
        least = model.family_spec.shortest_row
        if self.objective.sentence_order:
            least = _SHORTEST_PAIR
        if self.data.length < least:
            raise ValueError(f"data.length must be {least} or more, to hold the special tokens.")
        return self

    def find_obstacle_to_teachers(self) -> str | None:
        """Name the setting, if any, that rules out training teachers and distilling them."""
        obstacles = {
            "a trained model": self.from_model,
            "model.config": self.model.config,
            "model.module": self.model.module,
            "a model that is no decoder": self.model.family != "decoder",
            "objective.name": is_import_path(self.objective.name or ""),
            "optimizer.name": is_import_path(self.optimizer.name)
            or self.optimizer.name == "sophia",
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
        """Describe a new model of these settings, optionally with a tokenizer's real size."""
        model = self.model
        design = DESIGNS[model.design]
        description: dict[str, Any] = {
            "design": model.design,
            "vocab_size": vocab_size or self.data.vocab_size,
            "length": max(self.data.length, model.positions or 0),
            "width": model.width,
            "layers": model.layers,
            "heads": model.heads,
            "head_width": model.channels_per_head,
            "feed_forward": model.feed_forward,
            "dropout": model.dropout,
            "hashed_dropout": model.dropout > 0 and self.data.rules > 1,
            "spelling": model.spelling and not design.has("tied"),
            "induction": model.induction,
            "pooler": self.objective.sentence_order,
            "order_head": self.objective.sentence_order,
            "lora": self.lora.record(),
        }
        if model.init == "speedrun" and not design.has("tied"):  # folding would untie the table
            description["embedding_norm"] = "folded"
        if design.table_limit:
            description["embedding_width"] = model.embedding_width or model.width
        if model.family_spec.has_decoder:
            description["decoder_layers"] = model.layers
        if design.bigrams:
            description["pair_rows"] = model.pair_rows
        if design.sliding_window:
            description["window"] = model.window
        return Architecture.from_flat(description | dict(design.switches))

    def required_budget(self) -> Amount:
        """Return the budget, or refuse to go on without one."""
        if self.budget is None:
            raise InputError("There is no budget. Give one, such as --budget 10m.")
        return self.budget
