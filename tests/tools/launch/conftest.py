from support.isolation import no_launcher  # noqa: F401
