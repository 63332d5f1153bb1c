"""The gate, and its client for the route map."""
