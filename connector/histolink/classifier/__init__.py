"""Trained classifiers of nuclei, as the pipeline runs them."""
