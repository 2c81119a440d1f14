"""From slides and clinical tables to outcomes: patch diagnosis and survival."""
