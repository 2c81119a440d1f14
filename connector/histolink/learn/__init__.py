"""Calibration of thresholds, and training of the built-in model, which needs the `learn` extra."""
