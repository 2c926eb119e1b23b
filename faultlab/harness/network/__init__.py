"""Network faults, and the relay that carries them out."""
