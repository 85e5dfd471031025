"""From a request and a budget to a run's complete settings."""
