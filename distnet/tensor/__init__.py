"""NumPy programs as graphs of a few primitives: the traced array, derivatives, and an evaluator."""
