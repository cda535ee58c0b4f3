"""An example of a plugin: flow matching on points in the plane."""
