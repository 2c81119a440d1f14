"""Where slides and regions come from."""
