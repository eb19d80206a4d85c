"""Statistics, figures and the report's page."""
