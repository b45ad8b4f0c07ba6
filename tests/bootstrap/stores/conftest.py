from support.isolation import no_launcher  # noqa: F401
from support.redis_server import redis_port  # noqa: F401
