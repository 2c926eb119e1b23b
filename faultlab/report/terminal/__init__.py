"""The reports that are printed in the terminal."""
