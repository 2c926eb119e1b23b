"""What is checked between keys, and between a scenario and the files that it names."""
