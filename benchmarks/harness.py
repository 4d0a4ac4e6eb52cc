"""What the benchmark scripts share: interleaved timing, the data folder and Markdown tables."""

import os
import platform
import statistics
import time
from pathlib import Path

import torch


def interleaved_medians(contenders, rounds=7, calls=1, warmup=1, device="cpu"):
    """Median seconds per call of each function in `contenders`, which take turns so that drift hits all alike."""
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    for function in contenders.values():
        for _ in range(warmup):
            function()
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def data_file(name):
    folder = os.environ.get("FASTSPARANA_DATA")
    if not folder:
        raise SystemExit(f"Set FASTSPARANA_DATA to the folder that holds {name}.")
    path = Path(folder) / name
    if not path.exists():
        raise SystemExit(f"{path} does not exist.")
    return path


def hardware(device="cpu"):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU with {vectors}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(str(cell) for cell in row) + " |")
    print(flush=True)
