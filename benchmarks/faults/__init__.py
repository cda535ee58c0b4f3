"""A seeded campaign that injects faults into real launches. See docs/faults.md."""
