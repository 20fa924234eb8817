"""Labels are aligned with the ids, as in `transformers`: the model predicts each from the tokens before it."""

IGNORED = -100  # The label of a position that has no target.

# These name the tensors that the data gives to the built-in losses.
DESIRABLE = "desirable"  # For each sequence, it is 1 for a chosen or good answer and otherwise 0.
REFERENCE = "reference_log_probs"  # For each sequence, the starting model's sum; with GRPO, for each target.
KL = "kl"  # For a step, it is KTO's estimate of the distance from the starting model.
TEACHER_IDS = "teacher_ids"  # For each target, these are the tokens that the teacher finds likeliest there.
TEACHER_LOG_PROBS = "teacher_log_probs"
