"""The worker half: the loop and all that it drives. Only specs.py is free of torch."""
