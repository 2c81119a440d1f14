"""Survival models from a clinical table and image features."""
