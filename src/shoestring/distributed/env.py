"""Where this process stands among those that torchrun started."""

import os


def world_size() -> int:
    """Return the number of processes that train together."""
    if "RANK" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_worker() -> bool:
    """Tell whether this is one of several processes, and not the main one."""
    return world_size() > 1 and os.environ["RANK"] != "0"
