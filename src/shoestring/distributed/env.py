"""Where this process stands among those that torchrun started."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def is_follower() -> bool:
    return process_count() > 1 and os.environ["RANK"] != "0"
