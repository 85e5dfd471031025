"""One folder that runs gpu.py on a PyTorch image with no network. See `gpu.py --pack`."""

import shutil
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_LACKING = ["pydantic", "ijson", "backports.zstd", "chardet", "pathspec", "typing-extensions"]
_FOR_THE_TRAINER = ["--no-deps", "accelerate", "psutil"]  # or pip would fetch torch too
_PYTHONS = ["3.11", "3.12", "3.13"]
_PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]
_RUN = f"""#!/bin/sh
# Installs the wheels beside this file, and changes nothing else. Its arguments go to gpu.py.
set -e
here=$(cd "$(dirname "$0")" && pwd)
add() {{
    python3 -m pip install --quiet --no-index --find-links "$here/wheels" --upgrade \\
        --target "$here/site" "$@"
}}
add {" ".join(_LACKING)}
add {" ".join(_FOR_THE_TRAINER)}
PYTHONPATH="$here/site:$here/src" exec python3 "$here/gpu.py" "$@"
"""


def pack(folder: Path) -> None:
    """Write the package, gpu.py, the wheels that such an image lacks, and run.sh."""
    if folder.exists():
        sys.exit(f"{folder} exists already. Name a new folder.")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--constraint", _ROOT / "constraints.txt", "--dest", folder / "wheels"]
    download += [f"--platform={platform}" for platform in _PLATFORMS]
    for version in _PYTHONS:
        for packages in (_LACKING, _FOR_THE_TRAINER):
            subprocess.run([*download, f"--python-version={version}", *packages], check=True)
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(_ROOT / "src/shoestring", folder / "src/shoestring", ignore=compiled)
    for name in ("gpu.py", "pack.py"):
        shutil.copy(_ROOT / "benchmarks" / name, folder)
    (folder / "run.sh").write_text(_RUN, encoding="utf-8", newline="\n")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.0f} MB. Copy {folder} to the machine, and run: sh {folder}/run.sh")
