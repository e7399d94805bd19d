"""How kernels are compiled, cached, launched, recorded and spread over threads."""
