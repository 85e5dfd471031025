"""The Hugging Face Trainer under a time budget, given a fair chance.

It gets bf16 where the processor has it, torch.compile, fused AdamW, and a schedule that decays
fully by the deadline. Compiling is off the clock.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
import transformers as hf


class Deadline(hf.TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.start = float("inf")

    def progress(self) -> float:
        return max(0.0, (time.monotonic() - self.start) / self.seconds)

    def lr_factor(self, _step: int) -> float:
        return max(0.0, min(self.progress() / 0.05, 1.0, (1 - self.progress()) / 0.6))

    def on_step_end(self, args, state, control, **_):
        self.start = min(self.start, time.monotonic())  # the first step is free warm-up
        control.should_training_stop = self.progress() >= 1


def with_choices(parser: argparse.ArgumentParser, suited: Callable) -> argparse.Namespace:
    """`suited` gives the defaults for the arguments so far. Each becomes a flag."""
    parser.add_argument("out")
    parser.add_argument("--seconds", type=float, default=120.0)
    for name, default in {"seed": 0, **suited(parser.parse_known_args()[0])}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def train(model, rows, collate: Callable, args: argparse.Namespace) -> None:
    """Saves the model, and prints a line of JSON."""
    deadline = Deadline(args.seconds)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, deadline.lr_factor)
    on_gpu = torch.cuda.is_available()
    settings = hf.TrainingArguments(
        args.out,
        max_steps=10**8,
        per_device_train_batch_size=args.batch,
        dataloader_drop_last=True,  # another shape would be compiled on the clock
        use_cpu=not on_gpu,
        bf16=on_gpu or torch.cpu._is_avx512_bf16_supported(),
        torch_compile=args.compile,
        seed=args.seed,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = hf.Trainer(
        model, settings, collate, rows, callbacks=[deadline], optimizers=(optimizer, schedule)
    )
    tokens = trainer.train().global_step * args.batch * args.length
    model.save_pretrained(args.out)
    print(json.dumps({"tokens": tokens, "tokens_per_second": round(tokens / args.seconds)}))
