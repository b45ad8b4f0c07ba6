"""The communicator: its requests, collectives, error texts, status and traces."""
