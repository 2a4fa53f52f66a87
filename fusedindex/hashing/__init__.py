"""Hash families, which generate candidate bits, and selectors, which choose a code from them."""
