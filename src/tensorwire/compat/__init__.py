"""Stand-ins for other libraries' interfaces: `pygloo`, and `paddle` for Paddle's Gloo group."""
