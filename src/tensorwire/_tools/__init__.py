"""The `tensorwire` command, the launcher, `bench` and `doctor`."""
