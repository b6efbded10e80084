"""Optional capabilities, one module or folder each. A default run imports none of them."""
