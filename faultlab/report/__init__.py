"""Presents a judged run: as terminal text, as a page, and as a trace for Perfetto."""
