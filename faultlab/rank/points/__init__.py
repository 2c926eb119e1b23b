"""Points in the program itself, tapped only where a scenario names them."""
