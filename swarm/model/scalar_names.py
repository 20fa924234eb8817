"""The names of the scalars that a stage reports by itself, whatever the objective."""

BALANCE_LOSS = "balance_loss"
EXPERT_LOAD = "expert_load/"  # The block's number follows.
