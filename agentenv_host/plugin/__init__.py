"""All that a plugin may import: hook specs, provider protocols and the records they exchange."""
