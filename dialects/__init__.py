"""The dialects of Layline, and the upstream ops that xDSL lacks."""
