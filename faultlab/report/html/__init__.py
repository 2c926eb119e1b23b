"""The reports that are written as files: self-contained HTML pages, and a trace for Perfetto."""
