"""Speed, memory and faults, measured on the real product. docs/performance.md and docs/faults.md give the figures."""
