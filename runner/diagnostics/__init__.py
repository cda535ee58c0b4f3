"""`runner doctor --train`: checks that training computes correct results on this machine's devices."""
