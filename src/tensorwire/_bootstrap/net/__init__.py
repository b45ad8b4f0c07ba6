"""Sockets for setting a job up, shared by the TCP store and the join."""
