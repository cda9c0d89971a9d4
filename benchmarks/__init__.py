"""The measurements behind docs/benchmarks.md. Run them with `make benchmarks`."""

import time

IMPORT_TIME = time.monotonic()  # precedes the import of torch, so a budget that counts from it includes start-up
