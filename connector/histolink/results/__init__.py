"""The result folder, its exports and its report."""
