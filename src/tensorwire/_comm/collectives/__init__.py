"""Collectives: Python lays out who sends what to whom, and the engine runs that plan."""
