"""Outlines to measurements and classes."""
