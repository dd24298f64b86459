"""The built-in kernels by name. Importing this loads no library, so ``--help`` can list them."""

# Each kernel's name, and the module of ``kmedist.kernels`` that defines it.
KERNEL_MODULES = {
    "rbf": "stationary",
    "laplacian": "stationary",
    "laplacian_l1": "stationary",
    "matern": "stationary",
    "linear": "dot_product",
    "polynomial": "dot_product",
}
