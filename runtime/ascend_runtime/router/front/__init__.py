"""The front door: a request's route, key, room in the router and body."""
