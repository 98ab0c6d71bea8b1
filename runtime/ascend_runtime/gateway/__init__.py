"""One address for many services. It chooses a service, admits a tenant, relays and counts."""
