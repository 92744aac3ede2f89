"""Most of the suite's processes are short, and would spend much of their time in collections."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
