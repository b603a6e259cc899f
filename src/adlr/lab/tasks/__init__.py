"""What is trained: data, models, and a task of the user's own."""
