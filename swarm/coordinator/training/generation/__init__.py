"""Training that needs text from a model: GRPO's rollouts, a served teacher, and samples at evaluations."""
