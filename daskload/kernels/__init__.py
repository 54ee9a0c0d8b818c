"""How kernels are compiled and cached, their intrinsics, and the bijection."""
