"""`klrepro replicate`: trains a stored run again, and compares the two records."""
