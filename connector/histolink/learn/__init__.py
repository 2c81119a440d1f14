"""Training of the built-in model. Needs the `learn` extra."""
