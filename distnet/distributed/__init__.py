"""The communicator (one process, or MPI) and the ways to combine gradients."""
