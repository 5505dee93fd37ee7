"""Python runs this at its start in every process that a test begins. The tests' own process imports it too."""

import atexit
import gc

# Importing and tracing make millions of objects that live on, and the collector would walk them again and again.
gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)
