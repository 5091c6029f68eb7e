"""Pure functions: the sphere and its harmonics, kernels, spectra, stopping, and targets."""
