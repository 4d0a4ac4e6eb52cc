"""Seconds that importing the package adds to fastai's own import, in new processes."""

import statistics
import subprocess
import sys

PROGRAM = """
import time
start = time.perf_counter()
import fastai.vision.all
middle = time.perf_counter()
import fastsparana.all
print(middle - start, time.perf_counter() - middle)
"""

runs = [subprocess.check_output([sys.executable, "-W", "ignore", "-c", PROGRAM]).split() for _ in range(5)]
fastai, ours = (statistics.median(map(float, times)) for times in zip(*runs, strict=True))
print(f"fastai.vision.all: {fastai:.2f} s. fastsparana.all adds {ours:.2f} s.")
