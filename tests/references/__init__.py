"""Plain float64 twins in NumPy, written from the specifications. They import nothing of adlr."""
