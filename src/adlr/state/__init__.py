"""What an optimizer keeps, and how it is saved and loaded."""
