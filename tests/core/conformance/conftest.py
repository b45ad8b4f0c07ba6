from support.ranks import rank_forker, torch_rank_forker  # noqa: F401
