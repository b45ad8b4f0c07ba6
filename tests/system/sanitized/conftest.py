from support.ranks import rank_forker  # noqa: F401
