"""Turn an update rule into programs of primitive instructions, which a back end makes into kernels."""
