"""Hub and local models, and the miniature's starting model."""
