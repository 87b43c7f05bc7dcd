"""The CUDA launchers with no Paddle: for their benchmark, and for test/gpu."""
