"""The CUDA back end: generated Triton. Imported only when a CUDA parameter is stepped."""
