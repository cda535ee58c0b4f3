"""A seeded fault campaign against real launches. See docs/faults.md."""
