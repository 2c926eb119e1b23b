"""The part of faultlab that runs outside the ranks: it starts, times, signals and reaps them.

The harness never imports torch. It has no threads of its own, and does all its waiting in one `Loop`. To
follow a launch from start to end, begin with `launch.py`.
"""
