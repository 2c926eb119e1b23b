"""The points that lie in the program itself, and not in torch.distributed.

Their taps cost time, so a module's `install` runs only if a scenario or a search needs one of its points.
"""
