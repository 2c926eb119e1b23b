"""Outside the ranks: starting, timing, signalling and reaping them. It never imports torch."""
