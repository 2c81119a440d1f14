"""Finding wrong labels with a panel of cross-validated classifiers."""
