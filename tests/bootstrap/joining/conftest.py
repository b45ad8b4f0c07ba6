from support.isolation import no_launcher  # noqa: F401
from support.ranks import rank_forker  # noqa: F401
