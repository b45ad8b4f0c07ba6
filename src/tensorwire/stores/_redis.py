"""A store in a Redis server, through redis-py."""

from collections.abc import Callable
from typing import Any

from tensorwire._base import importing
from tensorwire._base.errors import Error
from tensorwire._bootstrap.net.sockets import describe
from tensorwire.stores._base import Store, UnavailableError, checked_endpoint

_PATIENCE_S = 10.0


class RedisStore(Store):
    """A store in a Redis server. It needs the `redis` extra, and connects on first use."""

    def __init__(
        self,
        host: str,
        port: int = 6379,
        *,
        password: str | None = None,
        username: str | None = None,
        db: int = 0,
    ) -> None:
        host, port = checked_endpoint(host, port)
        importing.require("redis", "redis", "a Redis store")
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self.host = host
        self._title = f"the Redis store at {describe((host, port))}"
        self._client = Redis(
            host,
            port,
            db,
            password,
            username=username,
            socket_timeout=_PATIENCE_S,
            socket_connect_timeout=_PATIENCE_S,
            retry=Retry(NoBackoff(), 1),  # Once, for a connection that the server let lapse.
            protocol=2,  # Servers before Redis 6 know no other.
        )

    def _set(self, key: str, value: bytes) -> None:
        self._call(self._client.set, key, value)

    def _get(self, key: str) -> bytes | None:
        value: bytes | None = self._call(self._client.get, key)
        return value

    def set_if_missing(self, key: str, value: bytes) -> bool:
        """Whether the key was set. Of several callers, only one succeeds."""
        return bool(self._call(self._client.setnx, key, value))

    def delete(self, key: str) -> None:
        """Remove the key, if it is there."""
        self._call(self._client.delete, key)

    def close(self) -> None:
        self._client.close()

    def _call(self, command: Callable[..., Any], key: str, *values: bytes) -> Any:
        import redis

        try:
            return command(key.encode(errors="surrogatepass"), *values)
        except redis.AuthenticationError:
            raise Error(f"{self._title} refused us: the password is wrong or missing") from None
        except (redis.ConnectionError, redis.TimeoutError) as error:
            raise UnavailableError(f"{self._title} does not answer ({error})") from None
        except redis.RedisError as error:
            raise Error(f"{self._title} failed: {error}") from None
