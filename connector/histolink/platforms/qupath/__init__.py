"""QuPath projects: reading, syncing, pulling labels and creating them."""
