"""Does llama.cpp, on the PATH, tokenize and write as we do? in_llama_cpp.py MODEL TEXT_FILE"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import shoestring
from shoestring.checkpoint.load_model import open_model

PROMPTS = ("Once upon a time", "The Queen said,", "It is 1865 and", "Alice", "He")


def llama(program: str, *words: object) -> str:
    command = [f"llama-{program}", *map(str, words)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return result.stdout.decode(errors="replace")


if __name__ == "__main__":
    name, text = sys.argv[1], Path(sys.argv[2])
    model, tokenizer = open_model(name)
    count = min(40, model.config.length // 2)
    with tempfile.TemporaryDirectory() as folder:
        file = shoestring.export(name, folder, format="gguf") / "model.gguf"
        plain = ["-m", file, "--no-escape"]
        ids = json.loads(llama("tokenize", *plain, "-f", text, "--ids", "--no-parse-special"))
        # By default it keeps keys and values in half precision, which can break a near tie.
        greedy = ["--temp", 0, "-n", count, "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        theirs = [llama("completion", *plain, *greedy, "-p", prompt) for prompt in PROMPTS]
    ours = [shoestring.generate(name, p, max_tokens=count, temperature=0) for p in PROMPTS]
    same_ids = ids == tokenizer.encode(text.read_bytes().decode())
    same = sum(
        a.strip() == b.removesuffix("[end of text]\n\n\n").strip()
        for a, b in zip(ours, theirs, strict=True)
    )
    print(f"{len(ids):,} ids, equal: {same_ids}. Equal greedy texts: {same} of {len(PROMPTS)}.")
    sys.exit(not same_ids or same < len(PROMPTS))
