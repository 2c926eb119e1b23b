"""What makes a fork stand in for a new interpreter: preloading, and serving a launcher's children."""
