"""Where this process stands among those that torchrun started."""

import os


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def is_worker() -> bool:
    return world_size() > 1 and os.environ["RANK"] != "0"
