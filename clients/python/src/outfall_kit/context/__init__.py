"""The context that travels with an event: its baggage, which holds the routing key, and its trace."""
