"""The same jobs as finetuning.py, with transformers and nothing of shoestring."""

import argparse
import csv
import json
import string
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers as hf
from rouge_score import rouge_scorer


class OnTime(hf.TrainerCallback):
    """Warms up for a tenth of the time, decays to zero, and stops."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start = seconds, None

    def progress(self) -> float:
        return (time.perf_counter() - self.start) / self.seconds if self.start else 0.0

    def rate(self, _step: int) -> float:
        return max(0.0, min(self.progress() / 0.1, (1 - self.progress()) / 0.9))

    def on_step_begin(self, *_, **__) -> None:
        self.start = self.start or time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        control.should_training_stop = self.progress() >= 1


def sst2(name: str, tasks: str, seconds: float) -> None:
    """The Trainer gets our batch and rate, grouping by length, and bf16 where it is native."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name)

    def read(split: str) -> datasets.Dataset:
        [file] = Path(tasks, "SST-2").glob(f"{split}.tsv*")
        rows = datasets.Dataset.from_csv(
            str(file), sep="\t", quoting=csv.QUOTE_NONE, na_filter=False
        )
        return rows.map(lambda batch: tokenizer(batch["sentence"], truncation=True), batched=True)

    clock = OnTime(seconds)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    abilities = torch.cpu.get_capabilities()
    with tempfile.TemporaryDirectory() as out:
        arguments = hf.TrainingArguments(
            out,
            per_device_train_batch_size=16,
            num_train_epochs=100,
            train_sampling_strategy="group_by_length",
            bf16=torch.cuda.is_available()
            or bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16")),
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            include_num_input_tokens_seen="non_padding",
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate)
        trainer = hf.Trainer(
            model,
            arguments,
            train_dataset=read("train"),
            processing_class=tokenizer,
            optimizers=(optimizer, schedule),
            callbacks=[clock],
        )
        steps = trainer.train().global_step
        result = trainer.predict(read("dev"))
    accuracy = (result.predictions.argmax(1) == result.label_ids).mean()
    speed = trainer.state.num_input_tokens_seen / seconds
    print(f"{accuracy:.1%} after {steps} updates, {speed:.0f} tokens/s")


def sni(name: str, tasks: str) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    scorer, scores = rouge_scorer.RougeScorer(["rougeL"], use_stemmer=True), []

    def end(text: str) -> str:
        text = text.strip()
        return text if text[-1] in string.punctuation else f"{text}."

    for file in sorted(Path(tasks, "sni/test").glob("*.json")):
        task = json.loads(file.read_bytes())
        shown = f"Definition: {end(task['Definition'][0])}\n\n" + "".join(
            f" Positive Example {n} -\nInput: {end(each['input'])}\n"
            f" Output: {end(each['output'])}\n\n"
            for n, each in enumerate(task["Positive Examples"][:2], 1)
        )
        for first in range(0, 100, 10):
            batch = task["Instances"][first : first + 10]
            asks = (
                f"Now complete the following example -\nInput: {end(i['input'])}" for i in batch
            )
            inputs = tokenizer(
                [f"{shown}{ask}\nOutput: " for ask in asks], padding=True, return_tensors="pt"
            )
            answers = tokenizer.batch_decode(
                model.generate(**inputs, max_new_tokens=128), skip_special_tokens=True
            )
            for instance, answer in zip(batch, answers, strict=True):
                scores.append(scorer.score_multi(instance["output"], answer)["rougeL"].fmeasure)
    print(f"{100 * sum(scores) / len(scores):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["sst2", "sni"])
    parser.add_argument("model")
    parser.add_argument("tasks", help="the folder that holds SST-2 and sni")
    parser.add_argument("seconds", type=float, nargs="?", default=300.0, help="for sst2")
    args = parser.parse_args()
    if args.task == "sst2":
        sst2(args.model, args.tasks, args.seconds)
    else:
        sni(args.model, args.tasks)
