"""`--watch`: one loop that keeps a result folder up to date with a folder, a QuPath project or a Cytomine project."""
