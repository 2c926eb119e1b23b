"""`make bench`: every benchmark in turn, or those that are named. Run it on an idle machine."""

import subprocess
import sys

ALL = [
    "audit",
    "trainers",
    "runs",
    "abort",
    "jobs",
    "state",
    "clock",
    "gpus",
    "warm",
    "sandbox",
    "growth",
    "flakes",
    "flake_order",
    "record",
    "rendering",
    "memory",
    "network",
    "search_cost",
    "search_quality",
    "scale",
]

missed = []
for name in sys.argv[1:] or ALL:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        missed.append(name)
sys.exit(f"\ntargets were missed in: {', '.join(missed)}" if missed else 0)
