"""The time, peak memory and size of `disco export`, imports and the parity check included.

python benchmarks/export_cost.py distilbert/distilgpt2 [options of disco export]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        site, start = Path(scratch, "site"), time.perf_counter()
        command = [sys.executable, "-m", "disco_py", "export", *sys.argv[1:], "--out", site]
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in site.rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    figures = {"seconds": seconds, "peak_gb": peak / 1e9, "size_mb": size / 1e6}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
