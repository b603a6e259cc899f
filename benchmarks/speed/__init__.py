"""What a step costs, and how fast the trainer is. Run these on a quiet machine."""
