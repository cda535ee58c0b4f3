"""Commands and their printing."""
