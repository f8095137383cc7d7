"""The core IR: a small operator set, its NumPy kernels, and graphs traced from them."""
