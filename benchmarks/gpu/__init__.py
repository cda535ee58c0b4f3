"""The benchmark for one H100. It needs no download. See docs/performance.md."""
