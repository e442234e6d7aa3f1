"""The training loop: a collector plays, a trainer learns, and a rollout joins them."""
