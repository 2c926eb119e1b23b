"""Finds the bugs of a training job with no scenario.

`job` runs the job without faults and makes a `Profile` of it. Each module in `questions` plans experiments
from that profile, and judges their runs with the help of `symptoms`. `audit` gives the questions to the
search engine, and sums up the answer to each.
"""
