"""What building CUDA C++ for a GPU and for the emulator have in common. None of it imports torch."""
