"""The page on which people review doubtful nuclei, and what becomes of their decisions."""
