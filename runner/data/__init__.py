"""Sources, their index, the order of samples and the feature cache."""
