"""Makes a create, a snapshot or a fork with an Idempotency-Key happen once, however often it is sent."""
