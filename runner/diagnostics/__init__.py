"""`runner doctor --train`: checks on this machine's own devices that training computes the right thing."""
