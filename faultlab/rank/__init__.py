"""Inside an observed process: start-up, points, and the faults that act there."""
