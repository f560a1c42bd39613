"""Problems and starting models."""
