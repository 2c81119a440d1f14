"""Agreement with reference labels."""
