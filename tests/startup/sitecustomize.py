"""For the processes that tests start: they would spend a third of their time collecting."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
