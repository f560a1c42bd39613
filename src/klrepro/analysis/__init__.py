"""From run records to a summary. Nothing here needs torch."""
