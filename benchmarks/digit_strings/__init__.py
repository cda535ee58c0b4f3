"""Whether the speech recipe generalizes: it trains on strings of recorded digits and speaks strings it never saw."""
