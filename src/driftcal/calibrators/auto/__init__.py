"""The self-tuning calibrators: several memories run at once, and a learned mix of them."""
