"""The gateway: named services, secrets in outgoing HTTPS, and egress proxies, served by a daemon of its own."""
