"""The claims, their scopes, and the statistics by which they are judged."""
