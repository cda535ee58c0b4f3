"""One folder a recipe. Only the registry imports these."""
