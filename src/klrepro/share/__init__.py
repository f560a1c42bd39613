"""Weights & Biases: live curves, and finished studies as a Report. The local record stays the authority."""
